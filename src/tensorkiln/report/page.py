"""One file that needs no network: the data as JSON, Plotly, and a script that draws them."""

import json
import secrets
from collections.abc import Mapping
from importlib.resources import files
from string import Template
from typing import Any

from plotly.offline import get_plotlyjs


def page(content: Mapping[str, Any]) -> str:
    """Names from a model travel only in the JSON, where no `<` is left to end its element."""
    folder = files(__package__)
    return Template((folder / "page.html").read_text("utf-8")).substitute(
        nonce=secrets.token_hex(16),
        data=json.dumps(content).replace("<", "\\u003c"),
        plotly=get_plotlyjs(),
        script=(folder / "page.js").read_text("utf-8"),
    )
