"""Have TVM print low-level functions as CUDA, and keep the text with how to launch it."""

import os

import tvm
import tvm_ffi

from opkiln.dsl import process
from opkiln.dsl.errors import ExecutionError
from opkiln.schedules.interface.grid import Launch
from opkiln.targets.cuda.code import LATCH, Code
from opkiln.targets.cuda.prelude import prelude_for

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
    return Code(prelude_for(kernels + LATCH * has_checks) + kernels, launches)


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
