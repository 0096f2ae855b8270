"""The header of an exported library. Of users' text it holds only checked identifiers."""

from collections.abc import Mapping, Sequence

from opkiln.dsl.dtypes import INTEGERS
from opkiln.schedules.interface.formula import Formula
from opkiln.schedules.interface.program import Buffer
from opkiln.targets.export.naming import parameter_names, setter_of
from opkiln.targets.interface.image import passed_buffers
from opkiln.targets.interface.target import Compiled

_C_TYPES = {
    **{name: f"{name}_t" for name in INTEGERS},
    **{"float16": "uint16_t", "bfloat16": "uint16_t", "float32": "float", "float64": "double"},
    "bool": "uint8_t",
}

_FRAME = """\
/* Written by opkiln.
 *
 * Every array is dense, row-major (the last axis is contiguous) and aligned to its element's size.
 * float16 and bfloat16 are passed as their bits, and bool as a byte that is 0 or 1. An output may
 * overlap no other array. The functions may be called from several threads at once.{remark} */
#ifndef {guard}
#define {guard}

#include <stdint.h>

#ifdef __cplusplus
extern "C" {{
#endif

{declarations}
#ifdef __cplusplus
}}
#endif

#endif
"""

_SETTER = """
/* Sets the most threads that later calls of this library use, and returns that number. A count
 * below 1 restores the default. */
int {}(int count);
"""

_ON_GPU = """
 *
 * The arrays lie on the current GPU and are aligned to 16 bytes. The last argument is a
 * cudaStream_t or CUstream of that GPU, or null. A call returns once its kernels are queued."""


def header(kernels: Sequence[tuple[str, Compiled]], *, on_gpu: bool = False) -> str:
    declarations = "\n".join(_declarations(name, compiled, on_gpu) for name, compiled in kernels)
    declarations += "" if on_gpu else _SETTER.format(setter_of(kernels[0][0]))
    return _FRAME.format(
        guard=f"OPKILN_{kernels[0][0]}_H", declarations=declarations, remark=_ON_GPU * on_gpu
    )


def prototype(
    name: str, arrays: Sequence[Buffer], parameters: Sequence[str], stream: str | None = None
) -> str:
    """Return a kernel's C prototype. `parameters` names the arrays and then the dimensions."""
    types = [f"{'const ' * (a.role == 'input')}{_C_TYPES[a.dtype]} *" for a in arrays]
    types += ["int64_t "] * (len(parameters) - len(arrays))
    last = f", void *{stream}" if stream else ""
    return f"int {name}({', '.join(map(str.__add__, types, parameters))}{last})"


def _declarations(name: str, compiled: Compiled, on_gpu: bool) -> str:
    interface = compiled.image.interface
    arrays = [interface.buffers[i] for i in passed_buffers(interface, compiled.constants)]
    wanted = [array.name if array.role == "input" else "out" for array in arrays]
    *parameters, stream = parameter_names([*wanted, *interface.dimensions, "stream"])
    dimensions = dict(zip(interface.dimensions, parameters[len(arrays) :], strict=True))
    roles = [
        f"{a.role}, {a.dtype}, shape ({', '.join(_show(e, dimensions) for e in a.shape)})"
        for a in arrays
    ]
    roles += ["a run-time dimension"] * len(dimensions)
    width = max(map(len, parameters))
    table = "".join(f" *   {p:{width}}  {r}\n" for p, r in zip(parameters, roles, strict=True))
    return (
        f"/* Returns 0, or a code that {name}_error explains.\n *\n{table} */\n"
        f"{prototype(name, arrays, parameters, stream if on_gpu else None)};\n\n"
        f"/* What a code from {name} means. The string is static. */\n"
        f"const char *{name}_error(int code);\n"
    )


def _show(formula: Formula, names: Mapping[str, str], nested: bool = False) -> str:
    if isinstance(formula, int | str):
        return names[formula] if isinstance(formula, str) else str(formula)
    operator, operands = formula[0], formula[1:]
    if operator.isalpha():
        return f"{operator}({', '.join(_show(operand, names) for operand in operands)})"
    if operator == "//":
        return f"floor({' / '.join(_show(operand, names, True) for operand in operands)})"
    text = f" {operator} ".join(_show(operand, names, True) for operand in operands)
    text = text.replace("+ -", "- ")
    return f"({text})" if nested else text
