"""Check any declaration's kernel and gradient, with no reference needed."""

from opkiln.tools.check.checker import check
from opkiln.tools.check.report import Report

__all__ = ["Report", "check"]
