"""Reading `te` into a stage graph, and checking what it reads."""

from opkiln.dsl.te.reader.externs import Extern
from opkiln.dsl.te.reader.graph import read_graph, read_pieces

__all__ = ["Extern", "read_graph", "read_pieces"]
