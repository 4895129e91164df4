"""Generated and stored inputs."""
