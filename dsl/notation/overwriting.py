"""In-place methods and item assignment, where no other tensor could see the change.

The Python object takes the new value. If the old value, or a tensor that shares its memory in
PyTorch, is needed in any other way, the declaration is refused when it returns.
"""

from typing import Any

from tvm import te

from opkiln.dsl import marks
from opkiln.dsl.dtypes import FLOATS
from opkiln.dsl.errors import ArgumentTypeError, UnsupportedError
from opkiln.dsl.notation import table
from opkiln.dsl.notation.sizes import require_shape
from opkiln.dsl.notation.stages import cast, dtype_of, stage
from opkiln.dsl.operators.sizes import shape_of
from opkiln.dsl.te.trace import call_declaring
from opkiln.dsl.te.tracing.state import Overwrite, current, users_line

# These change a tensor's shape or its place in autograd, and not its values.
_NOT_VALUES = ("squeeze", "unsqueeze", "transpose", "t", "detach", "swapaxes", "swapdims")


def key_in_place(name: str) -> str | None:
    """Return the key of the function whose value the method `name` gives to its tensor."""
    if name in table.FUNCTIONS or not name.endswith("_") or name[:-1] in _NOT_VALUES:
        return None
    return next((k for k in (name[:-1], f"Tensor.{name[:-1]}") if k in table.FUNCTIONS), None)


def new_value(name: str, key: str, x: Any, /, *args: Any, **options: Any) -> te.Tensor:
    """Return the function `key` of `x`, with the shape and the dtype of `x`."""

    def fitted(old: Any, value: te.Tensor) -> te.Tensor:
        if not isinstance(old, te.Tensor):
            table.refuse("changing an element in place", f"use the result of {key}")
        if dtype_of(value) in FLOATS and dtype_of(old) not in FLOATS:
            raise ArgumentTypeError(f"the result is floating, and the tensor {dtype_of(old)}")
        require_shape("the result", shape_of(value), shape_of(old))
        return stage(value.op.name, shape_of(old), cast(value, dtype_of(old)))

    return table.run(name, fitted, (x, table.call(key, x, *args, **options)), {})


def keeping_history(old: te.Tensor, new: te.Tensor) -> te.Tensor:
    """Return `new`. Autograd does not see a change under `no_grad`, so its gradient is `old`'s."""
    if table.is_recording() or dtype_of(old) not in FLOATS:
        return new

    def unchanged(heads: Any) -> list[te.Tensor]:
        return [call_declaring(table.call, ("Tensor.type_as", heads[0], source), {})]

    source = old.op.output(old.value_index)
    return marks.with_gradient([source], [new], unchanged)[0]


def refusal(name: str) -> str:
    return (
        f"{name} changes a tensor that the declaration did not make, or whose old value or a view "
        f"of it is used elsewhere; use the form that returns a new tensor, or .clone() first "
        f"({users_line()})"
    )


def overwrite(name: str, key: str, x: Any, /, *args: Any, **options: Any) -> te.Tensor:
    """Give `x` the value of the function `key` of it. `name` is how the user wrote that."""
    base = x
    while isinstance(base, te.Tensor) and marks.mark_of(base, marks.VIEW):
        (base,) = base.op.input_tensors
    is_made = isinstance(base, te.Tensor) and not isinstance(base.op, te.PlaceholderOp)
    if not is_made or marks.constant_of(base):
        raise UnsupportedError(refusal(name))
    # A gradient may keep the operands, which must go on meaning the old value.
    old = x.op.output(x.value_index)
    result = new_value(name, key, old, *(old if a is x else a for a in args), **options)
    result = keeping_history(old, result)
    current().overwrites.append(Overwrite(base.op, result.op, refusal(name)))
    x.__init_handle_by_constructor__(te._ffi_api.OpGetOutput, result.op, 0)
    return x
