"""The emulator as a device: host memory, and kernels compiled by the host's C++ compiler."""

import contextlib
import ctypes
import functools
import os
import platform
import re
import shlex
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from opkiln.dsl import process
from opkiln.dsl.errors import ExecutionError
from opkiln.targets import memory
from opkiln.targets.cuda.code import Code
from opkiln.targets.cuda.device import Module, Span, argument_table
from opkiln.targets.cuda.emulator.counts import COUNTED, Counts

_HERE = Path(__file__).parent
_COMMON_FLAGS = ("-std=c++17", "-shared", "-fPIC", "-pipe", "-w", "-fno-exceptions")
_NATIVE = ["-march=native"] if platform.machine() == "x86_64" else []
_RUNTIME_FLAGS = ("-O2", "-U_FORTIFY_SOURCE", "-fcf-protection=none", f"-I{_HERE}", *_NATIVE)
# The sanitizer's calls before each access go to our runtime; its own is not linked.
_KERNEL_FLAGS = (
    *("-Og", "-fsanitize=thread", "-nostdinc", "-nostdlib", "-fno-stack-protector"),
    *("-ffp-contract=off", "-fno-strict-aliasing", "-fwrapv", "-fno-math-errno"),
    *_NATIVE,
    *(f"-I{_HERE / 'include'}", "-include", "opkiln_emulator.h"),
)
_ALIGNMENT = 256  # as cudaMalloc gives
_POISON = 0xFF  # NaN in every floating-point type
_SHARED_SYMBOL = re.compile(r"^(\w+) (\w+) [bBdDu] _ZZ(\d+)(\w+)", re.MULTILINE)
_MODULES_REMEMBERED = 256

_RUNNING = process.fork_safe_lock()  # the runtime holds one launch


class Emulator:
    def __init__(self) -> None:
        self._blocks: dict[int, np.ndarray] = {}

    def current(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def load(self, code: Code, constants: Mapping[int, np.ndarray]) -> "_Loaded":
        return _Loaded(load(code.source, code.functions), constants)

    def allocate(self, size: int, stream: int) -> int:
        block = _fresh(size)
        self._blocks[memory.address(block)] = block
        return memory.address(block)

    def free(self, address: int, stream: int) -> None:
        del self._blocks[address]

    def upload(self, span: Span, host: int, stream: int) -> None:
        ctypes.memmove(span[0], host, span[1])

    def download(self, host: int, span: Span, stream: int) -> None:
        ctypes.memmove(host, *span)

    def is_capturing(self, stream: int) -> bool:
        return False


class _Loaded:
    """A launch has ended by the time that it returns, and there are no graphs."""

    def __init__(self, module: Module, constants: Mapping[int, np.ndarray]) -> None:
        self._module, self._blocks = module, {i: _fresh(a.nbytes) for i, a in constants.items()}
        self.constants = {i: memory.address(block) for i, block in self._blocks.items()}
        for i, array in constants.items():
            ctypes.memmove(self.constants[i], memory.address(array), array.nbytes)

    def launch(
        self, name: str, blocks: int, threads: int, spans: list[Span], sizes: list[int], stream: int
    ) -> None:
        self._module(name, blocks, threads, spans, sizes, stream)

    def latch(self, check: int, status: Span, stream: int) -> None:
        raise ExecutionError("the emulator captures no graphs")

    def take_fault(self) -> None:
        return None

    def mark(self, stream: int, is_captured: bool) -> None:
        return None


def _fresh(size: int) -> np.ndarray:
    block = memory.empty((size + 2 * _ALIGNMENT,), np.dtype(np.uint8))
    block.fill(_POISON)
    return block[-memory.address(block) % _ALIGNMENT :]


EMULATOR = Emulator()


def load(source: str, names: tuple[str, ...]) -> Module:
    """Return a function that launches the kernels `names` of the CUDA text `source`."""
    compiled = functools.cache(functools.partial(_compile, source, names))

    def launch(
        name: str, blocks: int, threads: int, spans: list[Span], sizes: list[int], stream: int
    ) -> None:
        counted, counts = COUNTED.get(), (ctypes.c_uint64 * len(Counts._fields))()
        library, shared = compiled(counted is not None)
        numbers = [number for span in (*shared[name], *spans) for number in span]
        with _RUNNING:
            fault = _runtime().opkiln_launch(
                library[f"opkiln_enter_{name}"],
                argument_table(spans, sizes),
                blocks,
                threads,
                (ctypes.c_uint64 * len(numbers))(*numbers),
                len(shared[name]),
                len(spans),
                None if counted is None else counts,
            )
        if fault:
            raise ExecutionError(f"the emulator stopped {name}: {fault.decode()}")
        if counted is not None:
            counted[name] = Counts(*counts)

    return launch


@functools.lru_cache(_MODULES_REMEMBERED)
def _compile(
    source: str, names: tuple[str, ...], counts: bool
) -> tuple[ctypes.CDLL, dict[str, list[Span]]]:
    with _RUNNING:
        _runtime()  # which has the hooks that the library calls
    entries = "".join(f"OPKILN_ENTRY({name})\n" for name in names)
    flags = (*_KERNEL_FLAGS, *(("-include", "opkiln_counting.h") if counts else ()))
    with tempfile.TemporaryDirectory(prefix="opkiln-") as folder:
        path = _build(folder, f'#line 1 "kernel.cu"\n{source}\n{entries}', flags)
        library = ctypes.CDLL(path)
        symbols = _run(["nm", "--print-size", "--defined-only", path])
    return library, _shared_arrays(library, symbols, names)


def _shared_arrays(
    library: ctypes.CDLL, symbols: str, names: Sequence[str]
) -> dict[str, list[Span]]:
    """Return each kernel's `__shared__` arrays, which have become its static variables."""
    arrays: dict[str, list[Span]] = {name: [] for name in names}
    for offset, size, length, rest in _SHARED_SYMBOL.findall(symbols):
        name = rest[: int(length)]
        entry = re.search(rf"^(\w+) \w+ T opkiln_enter_{name}$", symbols, re.MULTILINE)
        assert entry is not None
        address = ctypes.cast(library[f"opkiln_enter_{name}"], ctypes.c_void_p).value or 0
        arrays[name].append((address - int(entry[1], 16) + int(offset, 16), int(size, 16)))
    return arrays


@functools.cache
def _runtime() -> ctypes.CDLL:
    with tempfile.TemporaryDirectory(prefix="opkiln-") as folder:
        path = _build(folder, (_HERE / "runtime.cc").read_text(), _RUNTIME_FLAGS)
        library = ctypes.CDLL(path, ctypes.RTLD_GLOBAL)
    library.opkiln_launch.restype = ctypes.c_char_p
    return library


def _build(folder: str, source: str, flags: Sequence[str]) -> str:
    compiler = shlex.split(os.environ.get("CXX", "")) or ["g++"]
    path = os.path.join(folder, "library.so")
    _run([*compiler, *_COMMON_FLAGS, *flags, "-o", path, "-x", "c++", "-", "-lm"], source)
    return path


def _run(command: Sequence[str], text: str = "") -> str:
    try:
        done = subprocess.run(command, input=text, capture_output=True, text=True, check=False)
    except OSError as error:
        raise ExecutionError(
            f"the CUDA emulator needs a C++ compiler and binutils, and {command[0]} could not be "
            f"run ({error.strerror}); install g++ 12 or later, or name it in CXX"
        ) from error
    if done.returncode:
        raise ExecutionError(f"{command[0]} failed for the CUDA emulator:\n{done.stderr.strip()}")
    return done.stdout
