"""ONNX's operators, by kind. Importing the modules fills the table."""

from opkiln.tools.models.onnx.operators import (  # noqa: F401
    elementwise,
    folding,
    indexing,
    layers,
    quantised,
    recurrent,
    reductions,
    resizing,
    shapes,
    windows,
)
