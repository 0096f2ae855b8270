"""What a declaration reads from outside itself, which its kernels have built in."""

from opkiln.tools.captures.reads import Reads
from opkiln.tools.captures.watching import Captures, fields_of

__all__ = ["Captures", "Reads", "fields_of"]
