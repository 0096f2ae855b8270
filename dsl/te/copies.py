"""Operations that repeat one of `te`'s on other tensors. TVM knows nothing of them."""

from dataclasses import dataclass
from typing import Any, NamedTuple


@dataclass(frozen=True, eq=False)
class Copy:
    original: Any  # a te.ComputeOp
    inputs: dict[tuple[Any, int], Any]  # by the operation and output that `original` reads
    texts: dict[str, str]  # its name and note, by those of `original`


class Output(NamedTuple):
    """An output of a copy, with the fields by which a `te.Tensor` is found."""

    op: Copy
    value_index: int


# Where `te` needs a tensor for an output, a placeholder stands for it. The key is its operation.
Aliases = dict[Any, Output]
