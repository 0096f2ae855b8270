"""A bundle's `__main__`: unpack it, and run it with the opkiln that it carries."""

import sys
import tempfile
import zipfile
from pathlib import Path

if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="opkiln-") as folder:
        zipfile.ZipFile(sys.argv[0]).extractall(folder)
        sys.path.insert(0, folder)
        from opkiln.tools.bench.bundle.runner import main

        sys.exit(main(Path(folder)))
