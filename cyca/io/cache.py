"""Where cyca keeps what it can make again."""

import os
from pathlib import Path

import platformdirs


def cache_folder() -> Path:
    """It is made for its owner alone. Raises `OSError` if it cannot be made."""
    folder = Path(os.environ.get("CYCA_CACHE") or platformdirs.user_cache_path("cyca"))
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    return folder
