"""The one exception that users see."""


class Error(Exception):
    """A failure with a cause that the caller can mend. The message names the cause and the next step."""


class RangeError(Error):
    """On these inputs, a tensor left the range of the type that the engine holds it in."""
