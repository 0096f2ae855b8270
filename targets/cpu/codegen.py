"""Turn low-level TVM functions, or LLVM IR, into assembly."""

import os
import re
import tempfile
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx

from opkiln.dsl.errors import ExecutionError
from opkiln.schedules.interface.program import CODE_SIZE, Emit
from opkiln.targets.cpu.cores import thread_count, usable_cores
from opkiln.targets.cpu.processor import Processor

# Directives that make a symbol global, and those of the debug information that TVM always emits.
_UNWANTED_LINES = re.compile(r"^\t(?:\.(?:globl|weak|loc|file)\s|(?:#|//)DEBUG_).*\n", re.MULTILINE)
_DEBUG_SECTIONS = re.compile(
    r"^\t\.section\t\.debug_.*\n(?:(?!\t\.(?:section|text|data|bss)\b).*\n)*", re.MULTILINE
)
_LABELS = re.compile(r"^([\w.]+):", re.MULTILINE)
_SYMBOLS = re.compile(r"(?:\.L|\b__)[\w.]+")  # LLVM's labels, and the helpers that TVM adds
_PART_SIZE = 200  # values, for which it is worth starting LLVM


def generate(functions: Mapping[str, Any], processor: Processor) -> tvm_ffi.Module:
    """Return `functions` as optimised LLVM IR.

    TVM's usual pipeline is left out: they need no lowering, and the simplifier in that
    pipeline is slow and not IEEE-safe.
    """
    target = processor.tvm_target()
    try:
        lowered = tirx.transform.BindTarget(target)(tvm.IRModule(dict(functions)))
        return tvm_ffi.get_global_func("target.build.llvm")(lowered, target)
    except (RuntimeError, ValueError, TypeError) as error:
        raise ExecutionError(f"LLVM could not compile the kernel: {error}") from error


def assemble(emit: Emit, processor: Processor) -> str:
    """Return the functions as assembly with only local symbols, so that any two can be linked.

    LLVM works outside the GIL, so parts are compiled at the same time, and while the next are
    being written.
    """
    part: dict[str, Any] = {}
    texts: list[Future[str]] = []

    def take(name: str, function: Any) -> None:
        part[name] = function
        if sum(int(f.attrs.get(CODE_SIZE, 0)) for f in part.values()) >= _PART_SIZE:
            texts.append(threads.submit(_assemble_part, dict(part), len(texts), processor))
            part.clear()

    # OpenMP may have bound this thread to one core, and new threads inherit that.
    threads = ThreadPoolExecutor(
        thread_count(), initializer=os.sched_setaffinity, initargs=(0, usable_cores())
    )
    try:
        emit(take)
        last = _assemble_part(part, len(texts), processor) if part or not texts else ""
        return "".join(text.result() for text in texts) + last
    finally:
        threads.shutdown(cancel_futures=True)


def _assemble_part(functions: Mapping[str, Any], number: int, processor: Processor) -> str:
    text = generate(functions, processor).inspect_source("asm")
    text = _UNWANTED_LINES.sub("", _DEBUG_SECTIONS.sub("", text))
    own = set(_LABELS.findall(text)).difference(functions)
    return _SYMBOLS.sub(lambda m: f"{m[0]}_part{number}" if m[0] in own else m[0], text)


def wrap_assembly(assembly: str, functions: Sequence[str]) -> str:
    """Return LLVM IR that holds `assembly` and declares its `functions`."""
    escaped = assembly.replace("\\", "\\5C").replace('"', "\\22")
    declarations = "".join(f'declare dso_local void @"{name}"()\n' for name in functions)
    return f'module asm "{escaped}\t.text"\n{declarations}'


def function_table(functions: Sequence[str]) -> str:
    """Return the type and value, in LLVM IR, of an array of pointers to `functions`."""
    pointers = ", ".join(f'ptr @"{name}"' for name in functions)
    return f"[{len(functions)} x ptr] [{pointers}]"


def parse(ir: str, processor: Processor) -> tvm_ffi.Module:
    """Return a module of LLVM IR, which is compiled as it stands, with no optimisation."""
    target = str(processor.tvm_target())
    header = tvm_ffi.get_global_func("codegen.LLVMModuleCreate")(target, "opkiln").inspect_source()
    # TVM reads LLVM IR only from a path.
    with tempfile.TemporaryDirectory(prefix="opkiln-") as folder:
        path = Path(folder, "module.ll")
        path.write_text(header + ir)
        return tvm_ffi.load_module(str(path), keep_module_alive=False)
