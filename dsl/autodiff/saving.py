"""A forward pass that also returns some of its tensors, and a backward pass that takes them."""

from collections.abc import Callable, Mapping, Sequence

from tvm import te

from opkiln.dsl import marks
from opkiln.dsl.autodiff.joint import JointPass, Label
from opkiln.dsl.dtypes import FLOATS
from opkiln.dsl.errors import UnsupportedError
from opkiln.dsl.process import room_to_recurse
from opkiln.dsl.te.trace import declaring


@room_to_recurse()
def forward_saving(
    outputs: Sequence[te.Tensor], inputs: Sequence[te.Tensor], labels: Sequence[Label]
) -> list[te.Tensor]:
    """Return `outputs`, and then the tensor of each of `labels`, for the gradients of `inputs`."""
    with declaring(None):
        joint = JointPass(list(outputs), list(inputs))
        if any(label.aid is not None for label in labels):
            joint.gradients(blank_heads(outputs))
        tensors = {label: tensor for tensor, label in joint.labels.items()}
        if not tensors.keys() >= set(labels):
            raise UnsupportedError("the declaration's stages have changed since it was last traced")
        saved = [tensors[label] for label in labels]
        declared = joint.declared([*joint.reader.read(outputs), *saved], {})
        dtypes = [*(str(output.dtype) for output in outputs), *(tensor.dtype for tensor in saved)]
        # Naming the original stages keeps their checks and requirements.
        return [_in_dtype(x, dtype, outputs) for x, dtype in zip(declared, dtypes, strict=True)]


@room_to_recurse()
def backward_from_saved(
    outputs: Sequence[te.Tensor],
    inputs: Sequence[te.Tensor],
    heads: Sequence[te.Tensor | None],
    saved: Mapping[Label, te.Tensor],
    fitted: Callable[[te.Tensor, te.Tensor], te.Tensor],
) -> list[te.Tensor]:
    """Return the gradients of `inputs`, reading what `forward_saving` gave where that helps.

    `fitted` gives a tensor the extents of the one that it stands for.
    """
    with declaring(None):
        joint = JointPass(list(outputs), list(inputs))
        gradients = joint.reader.read(joint.gradients(heads))
        # Which aids a gradient declares may depend on the heads that it has.
        has_all = all(h is not None for h, y in zip(heads, outputs, strict=True) if _is_floating(y))
        given = {
            tensor: fitted(saved[label], joint.writer.tensors[tensor])
            for tensor, label in joint.labels.items()
            if label in saved and (has_all or label.aid is None)
        }
        declared = joint.declared(gradients, given)
        return [_in_dtype(d, str(x.dtype), ()) for d, x in zip(declared, inputs, strict=True)]


def blank_heads(outputs: Sequence[te.Tensor]) -> list[te.Tensor | None]:
    return [te.placeholder(y.shape, y.dtype, "head") if _is_floating(y) else None for y in outputs]


def _is_floating(x: te.Tensor) -> bool:
    return str(x.dtype) in FLOATS


def _in_dtype(x: te.Tensor, dtype: str, sources: Sequence[te.Tensor]) -> te.Tensor:
    attrs = {marks.DERIVED_FROM: list(sources), marks.EXACT: True}
    return te.compute(x.shape, lambda *i: x(*i).astype(dtype), name=x.op.name, attrs=attrs)
