"""The cache's folder, and the warning when it cannot be used."""

import os
import warnings
from pathlib import Path

import platformdirs

_troubled: set[Path] = set()


def cache_folder() -> Path:
    """Return `OPKILN_CACHE_DIR`, or else opkiln's folder in the user's cache, existing or not."""
    given = os.environ.get("OPKILN_CACHE_DIR")
    return Path(os.path.expanduser(given or platformdirs.user_cache_dir("opkiln"))).absolute()


def create(folder: Path) -> None:
    folder.mkdir(0o700, parents=True, exist_ok=True)  # whoever can write a kernel here can run code


def warn_once(folder: Path, trouble: str) -> None:
    """Warn of the first trouble with a folder. No build fails because of the cache."""
    if folder not in _troubled:
        _troubled.add(folder)
        warnings.warn(f"opkiln's cache: {trouble}", RuntimeWarning, stacklevel=2)
