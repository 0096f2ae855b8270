"""Borrow the threads of another library's OpenMP runtime."""

import contextlib
import ctypes
from collections.abc import Iterator

from opkiln.dsl.process import after_each_fork, is_forked


class OpenMP:
    """The threads of the OpenMP runtime that a loaded library uses."""

    def __init__(self, library: ctypes.CDLL) -> None:
        self._library = library
        entries = (library.GOMP_parallel, library.omp_get_thread_num)
        self._entries = (ctypes.c_void_p * 2)(*(ctypes.cast(e, ctypes.c_void_p) for e in entries))
        # The entry points that the pool takes; None in a fork, where OpenMP would hang.
        self.address = None if is_forked() else ctypes.addressof(self._entries)
        after_each_fork(lambda: setattr(self, "address", None))

    @contextlib.contextmanager
    def one_thread(self) -> Iterator[None]:
        """Keep the library's own parallel loops on the calling thread."""
        before = self._library.omp_get_max_threads()
        self._library.omp_set_num_threads(1)
        try:
            yield
        finally:
            self._library.omp_set_num_threads(before)
