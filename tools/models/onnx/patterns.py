"""Runs of nodes that are declared as one. The stages of the earlier nodes are then never read."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from opkiln.dsl.notation import call
from opkiln.dsl.notation.reductions import shifted_total
from opkiln.dsl.te.tracing.state import current
from opkiln.dsl.te.tracing.templates import traced_once
from opkiln.tools.models.declaring import shown, with_batch_norm
from opkiln.tools.models.onnx import table, values


@dataclass(frozen=True, eq=False)
class Step:
    """A node of a standard operator, with what it was given."""

    kind: str
    name: str
    given: Sequence[Any]
    producers: Sequence["Step | None"]  # of each input that is a node's first output
    attributes: Mapping[str, Any]
    context: Mapping[str, Any]
    readers: int  # of its first output

    def after(self, kind: str, position: int = 0) -> "Step | None":
        """Return the node that gives an input, if it is of this kind."""
        found = self.producers[position] if position < len(self.given) else None
        return found if found and found.kind == kind else None


def joined(step: Step) -> Any:
    """Return the output of a node that ends a pattern, or else None."""
    pattern = {"BatchNormalization": _normalised_convolution, "MatMul": _mixed_by_safe_softmax}
    return pattern[step.kind](step) if step.kind in pattern else None


def _normalised_convolution(step: Step) -> Any:
    conv, statistics = step.after("Conv"), step.given[1:]
    if not conv or conv.readers > 1 or step.attributes.get("training_mode"):
        return None
    x, weight, *bias = conv.given
    if not all(isinstance(v, np.ndarray) for v in (weight, *bias, *statistics)):
        return None
    if any(v.shape != weight.shape[:1] for v in statistics):
        return None
    epsilon = step.attributes.get("epsilon", 1e-5)
    merged = with_batch_norm(weight, bias[0] if bias else None, statistics, epsilon)
    current().node = shown(conv.name)
    return table.apply("Conv", [x, *merged], conv.attributes, conv.context)


def _mixed_by_safe_softmax(step: Step) -> Any:
    """Declare `Where(IsNaN(p), 0, p) @ v` for a softmax `p`, as PyTorch exports attention.

    A row of `p` is NaN wholly or not at all, so its total decides. With the test outside the
    product, the attention is one chain and `p` is not stored.
    """
    where = step.after("Where")
    test, softmax = (where.after("IsNaN"), where.after("Softmax", 2)) if where else (None, None)
    if not (where and test and softmax and test.after("Softmax") is softmax):
        return None
    zero, scores, mixed = where.given[1], *map(values.tensor, (softmax.given[0], step.given[1]))
    axis = softmax.attributes.get("axis", -1 if softmax.context["opset"] >= 13 else 1)
    is_zero = isinstance(zero, np.ndarray) and zero.size == 1 and not zero.any()
    if not is_zero or zero.ndim > scores.ndim or min(scores.ndim, mixed.ndim) < 2:
        return None
    if axis not in (-1, scores.ndim - 1):
        return None
    return traced_once(_mixed, [scores, mixed], {})


def _mixed(scores: Any, mixed: Any) -> Any:
    _, weights, total = shifted_total(scores, [scores.ndim - 1])
    return call("matmul", weights, mixed).div(total).masked_fill(total.isnan(), 0)
