"""The one exception that users see."""


class Error(Exception):
    """A failure with a cause that the caller can mend. The message names the cause and the next step."""


class RangeError(Error):
    """On these inputs, a tensor left the range of the type that the engine holds it in."""


def printable(text: str) -> str:
    """Names come from a model, so a terminal must never read them as control codes."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
