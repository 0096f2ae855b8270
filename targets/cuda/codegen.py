"""Have TVM print low-level functions as CUDA, and keep the text with how to launch it."""

import os
from importlib import resources

import tvm
import tvm_ffi

from opkiln.dsl import process
from opkiln.dsl.errors import ExecutionError
from opkiln.schedules.interface.grid import Launch, first_level, mma_struct
from opkiln.schedules.interface.instructions import GPU, Instruction
from opkiln.targets.cuda.code import LATCH, Code

# Where there is a driver, TVM would otherwise compile the text itself, with fast math.
_SOURCE_ONLY = "TVM_COMPILE_FORCE_FALLBACK"
_FIRST_KERNEL = 'extern "C" __global__'


def generate(module: tvm.IRModule) -> Code:
    """Return `module` as CUDA. TVM's pipeline is left out: its simplifier is not IEEE-safe."""
    functions = {name.name_hint: function for name, function in module.functions.items()}
    ordered = sorted(functions, key=lambda name: (len(name), name))
    kernels = "".join(_print(name, functions[name]) for name in ordered)
    launches = {name: Launch.of(functions[name]) for name in ordered}
    has_checks = any(launch.checks for launch in launches.values())
    return Code(_prelude(kernels + LATCH * has_checks) + kernels, launches)


def _prelude(kernels: str) -> str:
    """Return the device functions that `kernels` call, and those that they do in turn."""
    folder = resources.files(__package__)
    common, *sections = folder.joinpath("prelude.h").read_text().split("//---")
    for header in ("instructions.h", "tiles.h"):
        sections += folder.joinpath(header).read_text().split("//---")[1:]
    sections += map(_mma_section, GPU)
    needed = ""
    for section in reversed(sections):
        names, _, text = section.partition("\n")
        if any(name in kernels or name in needed for name in names.split()):
            needed = text + needed
    return f"{common}{needed}\n"


def _mma_section(row: Instruction) -> str:
    name, total = mma_struct(row), 'float, "+f"' if row.total == "float32" else 'int, "+r"'
    # The text may be compiled again, for an older GPU than it was planned for.
    level = first_level(row)
    return (
        f"{name},\n#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < {10 * level}\n"
        f'#error "tensor cores take {row.left} only from sm_{level}; build for this GPU\'s arch"\n'
        f'#endif\nOPKILN_MMA({name}, "{row.intrinsic}", {total})\n'
    )


def _print(name: str, function: tvm.tirx.PrimFunc) -> str:
    target = tvm.target.Target({"kind": "cuda", "arch": "sm_80"})
    build = tvm_ffi.get_global_func("target.build.cuda")
    try:
        with process.environment({_SOURCE_ONLY: os.environ.get(_SOURCE_ONLY, "1")}):
            built = build(tvm.IRModule({name: function}), target)
    except (RuntimeError, ValueError, TypeError) as error:
        raise ExecutionError(f"TVM could not print the kernel as CUDA: {error}") from error
    # What comes before the definition is a prototype, and headers that NVRTC does not have.
    text = built.inspect_source()
    return text[text.rindex(_FIRST_KERNEL) :]
