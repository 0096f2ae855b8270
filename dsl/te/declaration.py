"""What tracing gives and reading takes."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from tvm import te

from opkiln.dsl.ir.expr import Expr
from opkiln.dsl.te.copies import Aliases


@dataclass(frozen=True, eq=False)
class Declaration:
    inputs: tuple[te.Tensor, ...]
    outputs: tuple[te.Tensor, ...]
    dimensions: dict[str, Any]  # int64 variables by name, in order of first appearance
    single: bool  # the function returned one tensor, not a sequence
    guards: tuple[Expr, ...]  # the conditions on the dimensions under which it declares this
    # The placeholders that stand for captured arrays, with their values. They are not `inputs`.
    constants: dict[te.Tensor, np.ndarray] = field(default_factory=dict)
    aliases: Aliases = field(default_factory=dict)
