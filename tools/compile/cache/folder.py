"""Where the cache lies, and how its troubles are told."""

import os
import warnings
from pathlib import Path

import platformdirs

_troubled: set[Path] = set()


def cache_folder() -> Path:
    """`OPKILN_CACHE_DIR`, or else opkiln's place in the user's cache. It need not exist."""
    given = os.environ.get("OPKILN_CACHE_DIR")
    return Path(os.path.expanduser(given or platformdirs.user_cache_dir("opkiln"))).absolute()


def create(folder: Path) -> None:
    folder.mkdir(0o700, parents=True, exist_ok=True)  # whoever can write a kernel here can run code


def warn_once(folder: Path, trouble: str) -> None:
    """No build fails for the cache's sake, and a full disk is not news a second time."""
    if folder not in _troubled:
        _troubled.add(folder)
        warnings.warn(f"opkiln's cache: {trouble}", RuntimeWarning, stacklevel=2)
