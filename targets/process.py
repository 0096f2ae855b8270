"""Tell whether this process is a fork of another, and so lacks the threads that it had started."""

import os

_FORKED_WITHOUT_EXEC = 0x40  # Linux's PF_FORKNOEXEC
_IMPORTING_PROCESS = os.getpid()  # `import opkiln` loads this module at once


def is_forked() -> bool:
    """Ask Linux, which also knows of a fork before opkiln's import. A sandbox may not tell."""
    try:
        with open("/proc/self/stat", "rb") as file:
            flags = int(file.read().rpartition(b")")[2].split()[6])
    except OSError:
        flags = 0
    return bool(flags & _FORKED_WITHOUT_EXEC) or os.getpid() != _IMPORTING_PROCESS
