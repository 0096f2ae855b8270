"""Keep a worker process from outliving its parent."""

import ctypes
import os
import signal

_PR_SET_PDEATHSIG = 1
_prctl = ctypes.CDLL(None).prctl


def die_with(parent: int) -> None:
    """Have Linux kill this process when the thread of `parent` that started it ends.

    That needs no handler on either side, so it holds for SIGKILL and in the middle of a kernel.
    """
    _prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    if os.getppid() != parent:  # it has ended already
        os._exit(1)
