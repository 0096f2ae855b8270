"""How large a declaration may be, and room on the stack to work on the largest."""

import contextlib
import gc
import os
import sys
import threading
from collections.abc import Iterator

MAX_DEPTH = 1000  # of one stage's expression
MAX_OPERATIONS = 50_000  # in one stage's expression
MAX_STAGES = 10_000

_lock = threading.RLock()
# A child must not inherit a lock that nobody will release.
os.register_at_fork(
    before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
)


@contextlib.contextmanager
def room_to_recurse() -> Iterator[None]:
    """Raise Python's recursion limit for a while. It is global, so threads take turns.

    Garbage is collected less often meanwhile, which saves a sixth of the time.
    """
    with _lock:
        limit, thresholds = sys.getrecursionlimit(), gc.get_threshold()
        gc.set_threshold(thresholds[0] and 50_000, *thresholds[1:])
        sys.setrecursionlimit(max(limit, 30 * MAX_DEPTH))
        try:
            yield
        finally:
            sys.setrecursionlimit(limit)
            gc.set_threshold(*thresholds)
