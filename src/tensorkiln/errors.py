"""The one exception that users see."""


class Error(Exception):
    """A failure with a cause that the caller can mend. The message names the cause and the next step."""
