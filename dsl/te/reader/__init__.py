"""Reading `te` into a stage graph, and checking what it reads."""

from opkiln.dsl.te.reader.declaration import read_graph, read_pieces
from opkiln.dsl.te.reader.externs import Extern

__all__ = ["Extern", "read_graph", "read_pieces"]
