"""The checks of `opkiln doctor`."""

import os
import platform
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from importlib import metadata
from typing import NamedTuple

from opkiln.dsl.errors import Error
from opkiln.tools.cli.cache import summary
from opkiln.tools.compile.cache.folder import cache_folder, create

_OPTIONAL = {
    "torch": "pip install 'opkiln[torch]', for the PyTorch bridge and the benchmark's peer",
    "onnxruntime": "pip install 'opkiln[onnx]', for the benchmark's peer",
}


class Item(NamedTuple):
    topic: str
    found: str
    fix: str = ""
    is_fatal: bool = False


def diagnose() -> Iterator[Item]:
    yield Item("opkiln", f"{_version('opkiln')}, on Python {platform.python_version()}")
    yield from _packages()
    yield _cache()
    yield from _kernels()
    yield _tool("C compiler", os.environ.get("CC") or "cc", "install gcc or clang, to export")
    yield _tool("C++ compiler", os.environ.get("CXX") or "g++", "install g++, to emulate CUDA")
    yield _cuda_compiler()
    query = ("--query-gpu=name,driver_version", "--format=csv,noheader")
    gpus = _output_of("nvidia-smi", *query)
    yield Item("GPU", "; ".join(gpus) or "none", "" if gpus else "install NVIDIA's driver")


def _packages() -> Iterator[Item]:
    required = (line for line in metadata.requires("opkiln") or () if ";" not in line)
    for name, pinned in (line.split("==") for line in required if "==" in line):
        if (found := _version(name)) == pinned:
            yield Item(name, f"{found}, as pinned")
        else:
            yield Item(name, found or "missing", f"pip install {name}=={pinned}", is_fatal=True)
    yield Item("numpy", _version("numpy") or "missing")
    for name, fix in _OPTIONAL.items():
        found = _version(name)
        yield Item(name, found or "missing", "" if found else fix)


def _kernels() -> Iterator[Item]:
    try:
        import numpy as np

        from opkiln import ops
        from opkiln.targets.cpu.processor import this_processor

        processor = this_processor()
        works = ops.sum(np.arange(100, dtype="float32")) == sum(range(100))
    except Exception as error:  # a broken installation is what this command is for
        yield Item("kernels", f"{type(error).__name__}: {error}", "mend that, or reinstall", True)
        return
    machine = processor.machine
    yield Item(
        "CPU",
        f"{processor.model}, {machine.threads} threads, {machine.vector_registers} vectors of "
        f"{machine.vector_bytes} bytes, L1 {machine.l1_bytes >> 10} KiB, "
        f"L2 {machine.l2_bytes >> 10} KiB",
    )
    yield Item("CPU features", " ".join(sorted(processor.extensions)))
    if works:
        yield Item("kernels", "a test kernel builds and runs")
    else:
        yield Item("kernels", "a test kernel is wrong", "report this output", is_fatal=True)


def _cache() -> Item:
    try:
        create(cache_folder())
        tempfile.TemporaryFile(dir=cache_folder()).close()
        return Item("cache", summary())
    except (Error, OSError) as error:
        return Item("cache", str(error), "mend that, or set OPKILN_CACHE_DIR to another folder")


def _cuda_compiler() -> Item:
    from opkiln.targets.cuda import compilers

    found = compilers.version()
    return Item("nvcc or NVRTC", found or "missing", "" if found else "pip install 'opkiln[cuda]'")


def _tool(topic: str, command: str, fix: str) -> Item:
    lines = _output_of(*command.split(), "--version")
    version = next((line for line in lines if "release" in line), lines[0] if lines else "")
    return Item(topic, version or "missing", "" if version else fix)


def _output_of(program: str, *arguments: str) -> list[str]:
    if shutil.which(program) is None:
        return []
    try:
        done = subprocess.run([program, *arguments], capture_output=True, text=True, timeout=10)
    except subprocess.TimeoutExpired:
        return []
    return done.stdout.splitlines() if done.returncode == 0 else []


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None
