"""What a declaration reads from outside itself, which its kernels have built in."""

from opkiln.tools.jit.captures.reads import Reads
from opkiln.tools.jit.captures.watching import Captures, fields_of

__all__ = ["Captures", "Reads", "fields_of"]
