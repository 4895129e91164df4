"""Where an error is made."""
