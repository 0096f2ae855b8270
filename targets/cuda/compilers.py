"""Compile CUDA text to machine code or PTX, with NVRTC from PyPI or else the toolkit's nvcc."""

import ctypes
import functools
import importlib.util
import re
import shutil
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from opkiln.dsl.errors import ExecutionError

MISSING = "there is no CUDA compiler; run pip install 'opkiln[cuda]', or put nvcc on the PATH"

# A product is fused into a sum only where the schedule says so, as on a CPU.
_FLAGS = ("--std=c++17", "--fmad=false", "--ptxas-options=-v")
_USAGE = re.compile(
    r"entry function '(\w+)'.*?(\d+) bytes spill stores.*?Used (\d+) registers", re.DOTALL
)


@dataclass(frozen=True)
class Usage:
    registers: int
    spilled_bytes: int


@dataclass(frozen=True)
class Binary:
    data: bytes
    usage: dict[str, Usage]  # of each kernel; empty for PTX


@functools.cache
def version() -> str | None:
    """Return the name and release of the compiler that is used, if there is one."""
    if (nvrtc := _nvrtc()) is not None:
        major, minor = ctypes.c_int(), ctypes.c_int()
        nvrtc[0].nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
        return f"NVRTC {major.value}.{minor.value}"
    if shutil.which("nvcc") is None:
        return None
    text = subprocess.run(["nvcc", "--version"], capture_output=True, text=True, check=False).stdout
    release = re.search(r"release ([\d.]+)", text)
    return f"nvcc {release[1]}" if release else None


@functools.cache
def levels() -> list[int]:
    """Return the architectures that the compiler knows, as 90 for sm_90; none if there is none."""
    if (nvrtc := _nvrtc()) is not None:
        count = ctypes.c_int()
        nvrtc[0].nvrtcGetNumSupportedArchs(ctypes.byref(count))
        nvrtc[0].nvrtcGetSupportedArchs(known := (ctypes.c_int * count.value)())
        return sorted(known)
    if version() is None:
        return []
    done = subprocess.run(["nvcc", "--list-gpu-code"], capture_output=True, text=True, check=False)
    return sorted(set(map(int, re.findall(r"sm_(\d+)", done.stdout))))


def compile_for(source: str, architecture: str) -> Binary:
    """Return a cubin for an architecture such as "sm_90", or PTX for one such as "compute_90"."""
    if version() is None:
        raise ExecutionError(MISSING)
    # Code for sm_90a has wgmma, and runs on the same GPUs.
    architecture = "sm_90a" if architecture == "sm_90" else architecture
    data, log = (_with_nvrtc if _nvrtc() else _with_nvcc)(source, architecture)
    if data is None:
        raise ExecutionError(f"{version()} could not compile for {architecture}:\n{log.strip()}")
    found = _USAGE.findall(log)
    return Binary(data, {name: Usage(int(r), int(s)) for name, s, r in found})


def virtual(architecture: str) -> str:
    """Return the PTX target for this GPU and later ones. A suffix would tie it to this one."""
    return architecture.replace("sm_", "compute_").rstrip("af")


def _with_nvcc(source: str, architecture: str) -> tuple[bytes | None, str]:
    kind = "--cubin" if architecture.startswith("sm_") else "--ptx"
    command = ["nvcc", kind, f"--gpu-architecture={architecture}", *_FLAGS, "-o", "out", "in.cu"]
    with tempfile.TemporaryDirectory(prefix="opkiln-") as folder:
        Path(folder, "in.cu").write_text(source)
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
        return None if done.returncode else Path(folder, "out").read_bytes(), done.stderr


@functools.cache
def _nvrtc() -> tuple[ctypes.CDLL, Path] | None:
    """Return the library and its headers, if the `cuda` extra is installed."""
    spec = importlib.util.find_spec("nvidia")
    for folder in (spec.submodule_search_locations or ()) if spec else ():
        library, headers = Path(folder, "cu13/lib/libnvrtc.so.13"), Path(folder, "cu13/include")
        if library.exists() and all(
            (headers / h).exists() for h in ("cuda_fp16.h", "crt/host_defines.h")
        ):
            # NVRTC opens these by name, and their folder is on no search path.
            for builtins in library.parent.glob("libnvrtc-builtins.so.*"):
                ctypes.CDLL(str(builtins))
            return ctypes.CDLL(str(library)), headers
    return None


def _with_nvrtc(source: str, architecture: str) -> tuple[bytes | None, str]:
    found = _nvrtc()
    assert found is not None
    (library, headers), program = found, ctypes.c_void_p()
    if code := library.nvrtcCreateProgram(
        ctypes.byref(program), source.encode(), b"in.cu", 0, None, None
    ):
        return None, f"nvrtcCreateProgram returned {code}"

    def result(kind: str) -> bytes:
        size = ctypes.c_size_t()
        library[f"nvrtcGet{kind}Size"](program, ctypes.byref(size))
        buffer = ctypes.create_string_buffer(size.value)
        library[f"nvrtcGet{kind}"](program, buffer)
        return buffer.raw

    # Where there is a driver, a hit in its cache would skip ptxas, and so the report of registers.
    flags = [f"--gpu-architecture={architecture}", f"-I{headers}", "--no-cache", *_FLAGS]
    options = (ctypes.c_char_p * len(flags))(*map(str.encode, flags))
    try:
        failed = library.nvrtcCompileProgram(program, len(flags), options)
        log = result("ProgramLog").rstrip(b"\0").decode(errors="replace")
        if failed:
            return None, log
        return result("CUBIN") if architecture.startswith("sm_") else result("PTX")[:-1], log
    finally:
        library.nvrtcDestroyProgram(ctypes.byref(program))
