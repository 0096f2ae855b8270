"""Differentiation of `te`. It works on expressions, and knows no operator's name."""

from opkiln.dsl.autodiff.forward import push_forward
from opkiln.dsl.autodiff.reverse import differentiate

__all__ = ["differentiate", "push_forward"]
