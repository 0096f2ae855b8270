"""Import this before `torch.export.load`: it registers the operator that a saved graph calls."""

import opkiln.tools.jit.pytorch.operator  # noqa: F401

__all__: list[str] = []
