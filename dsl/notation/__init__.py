"""Whole-tensor notation: PyTorch's functions, each as plain `te.compute` stages.

Importing the modules fills the one table, `FUNCTIONS`. `call` runs an entry inside a declaration.
"""

from opkiln.dsl.notation import (  # noqa: F401
    activations,
    factories,
    indexing,
    joins,
    losses,
    norms,
    pointwise,
    products,
    reductions,
    resampling,
    scans,
    scatter_reductions,
    sorting,
    views,
    windows,
)
from opkiln.dsl.notation.table import FUNCTIONS, call

__all__ = ["FUNCTIONS", "call"]
