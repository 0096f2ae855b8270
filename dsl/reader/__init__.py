"""Reading `te` into a stage graph, and checking what it reads."""

from opkiln.dsl.reader.declaration import read_graph

__all__ = ["read_graph"]
