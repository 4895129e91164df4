"""Models that are named "hf:OWNER/REPO/FILE", from the Hugging Face Hub or from its client's cache."""

import os
from collections.abc import Collection
from pathlib import Path
from typing import Any

from tensorkiln.disk_cache import cache_entry
from tensorkiln.errors import Error
from tensorkiln.files import digest

PREFIX = "hf:"


def download(label: str, **options: Any) -> Path:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    from huggingface_hub import hf_hub_download

    parts = label.removeprefix(PREFIX).split("/")
    if len(parts) < 3 or not all(parts) or ".." in parts:
        raise Error(f"{label} does not name a file\nWrite hf:OWNER/REPO/FILE.")
    try:
        return Path(hf_hub_download("/".join(parts[:2]), "/".join(parts[2:]), **options))
    except Exception as error:  # The hub's errors, its HTTP client's and the file system's share no base.
        reason = str(error).strip().partition("\n")[0]
        raise Error(f"cannot fetch {label}: {reason}\nCheck the name and the network.") from error


def download_with(label: str, companions: Collection[str]) -> Path:
    """The hub's cache is made of links that lead out of a model's folder, so this gives it a real one."""
    folder = cache_entry(f"model-{digest(label)}")
    for name in sorted(companions):
        download(f"{label.rpartition('/')[0]}/{name}", local_dir=folder)
    return download(label, local_dir=folder)
