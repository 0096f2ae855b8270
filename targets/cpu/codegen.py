"""Turn low-level TVM functions, or LLVM IR, into assembly."""

import os
import re
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx

from opkiln.dsl.errors import ExecutionError
from opkiln.schedules.interface.program import CODE_SIZE
from opkiln.targets.cpu.cores import thread_count, usable_cores
from opkiln.targets.cpu.processor import Processor

# Directives that make a symbol global, and those of the debug information that TVM always emits.
_UNWANTED_LINES = re.compile(r"^\t(?:\.(?:globl|weak|loc|file)\s|(?:#|//)DEBUG_).*\n", re.MULTILINE)
_DEBUG_SECTIONS = re.compile(
    r"^\t\.section\t\.debug_.*\n(?:(?!\t\.(?:section|text|data|bss)\b).*\n)*", re.MULTILINE
)
_LABELS = re.compile(r"^([\w.]+):", re.MULTILINE)
_SYMBOLS = re.compile(r"(?:\.L|\b__)[\w.]+")  # LLVM's labels, and the helpers that TVM adds
_PART_SIZE = 200


def generate(module: tvm.IRModule, processor: Processor) -> tvm_ffi.Module:
    """Return `module` as optimised LLVM IR.

    TVM's usual pipeline is left out: the module needs no lowering, and the simplifier in that
    pipeline is slow and not IEEE-safe.
    """
    target = processor.tvm_target()
    try:
        lowered = tirx.transform.BindTarget(target)(module)
        return tvm_ffi.get_global_func("target.build.llvm")(lowered, target)
    except (RuntimeError, ValueError, TypeError) as error:
        raise ExecutionError(f"LLVM could not compile the kernel: {error}") from error


def assemble(module: tvm.IRModule, processor: Processor) -> str:
    """Return `module` as assembly with only local symbols, so that any two can be linked.

    Its parts are compiled at the same time, as LLVM works outside the GIL.
    """
    parts = _parts(module)

    def assemble_part(number: int) -> str:
        text = generate(tvm.IRModule(parts[number]), processor).inspect_source("asm")
        text = _UNWANTED_LINES.sub("", _DEBUG_SECTIONS.sub("", text))
        own = set(_LABELS.findall(text)) - {
            str(f.attrs["global_symbol"]) for f in parts[number].values()
        }
        return _SYMBOLS.sub(lambda m: f"{m[0]}_part{number}" if m[0] in own else m[0], text)

    if len(parts) == 1:
        return assemble_part(0)
    # OpenMP may have bound this thread to one core, and new threads inherit that.
    with ThreadPoolExecutor(
        thread_count(), initializer=os.sched_setaffinity, initargs=(0, usable_cores())
    ) as threads:
        return "".join(threads.map(assemble_part, range(len(parts))))


def _parts(module: tvm.IRModule) -> list[dict[Any, Any]]:
    """Return the functions, largest first, in parts that are each worth starting LLVM for."""
    functions = dict(module.functions.items())
    sizes = {name: int(f.attrs.get(CODE_SIZE, 0)) for name, f in functions.items()}
    parts: list[dict[Any, Any]] = [{}]
    for name in sorted(sizes, key=lambda name: (-sizes[name], name.name_hint)):
        if sum(map(sizes.__getitem__, parts[-1])) >= _PART_SIZE:
            parts.append({})
        parts[-1][name] = functions[name]
    return parts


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
