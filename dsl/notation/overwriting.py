"""In-place methods, such as `x.masked_fill_(mask, 0)`, where no other tensor could see the change.

The Python object takes the new value. If the old value, or a tensor that shares its memory in
PyTorch, is needed in any other way, the declaration is refused when it returns.
"""

from typing import Any

from tvm import te

from opkiln.dsl import marks
from opkiln.dsl.dtypes import FLOATS
from opkiln.dsl.errors import ArgumentTypeError
from opkiln.dsl.notation import table
from opkiln.dsl.notation.sizes import require_shape
from opkiln.dsl.notation.stages import cast, dtype_of, stage
from opkiln.dsl.operators.sizes import shape_of
from opkiln.dsl.te.tracing.state import Overwrite, current, users_line

# These change a tensor's shape or its place in autograd, and not its values.
_NOT_VALUES = ("squeeze", "unsqueeze", "transpose", "t", "detach", "swapaxes", "swapdims")


def can_overwrite(key: str) -> bool:
    return key in table.FUNCTIONS and key not in _NOT_VALUES


def overwrite(key: str, x: Any, /, *args: Any, **options: Any) -> te.Tensor:
    """Give `x` the value of the function `key` of it."""
    name = f"{key}_" if "." not in key else f"{key} with inplace=True"

    def fitted() -> te.Tensor:
        if not isinstance(x, te.Tensor):
            table.refuse("changing an array or an element in place", f"use {key}")
        if dtype_of(value) in FLOATS and dtype_of(x) not in FLOATS:
            raise ArgumentTypeError(f"the result is floating, and the tensor {dtype_of(x)}")
        require_shape("the result", shape_of(value), shape_of(x))
        return stage(value.op.name, shape_of(x), cast(value, dtype_of(x)))

    value = table.call(key, x, *args, **options)
    result = table.run(name, fitted, (), {})
    base = x
    while marks.mark_of(base, marks.VIEW):
        (base,) = base.op.input_tensors
    message = (
        f"{name} changes a tensor that is an input, or whose old value or a view of it is used "
        f"elsewhere; a declared tensor never changes, so use the result of {key} ({users_line()})"
    )
    current().overwrites.append(Overwrite(base.op, result.op, message))
    x.__init_handle_by_constructor__(te._ffi_api.OpGetOutput, result.op, 0)
    return x
