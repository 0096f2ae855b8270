"""Where the batch, channel and spatial axes of an image lie."""

from collections.abc import Sequence
from dataclasses import dataclass

from tvm import te

from opkiln.dsl.errors import ArgumentError
from opkiln.dsl.operators.arguments import alternatives
from opkiln.dsl.operators.sizes import Shape, Size, shape_of, show

# Channels first, channels last, and channels in blocks.
_PATTERNS = ("NC{}", "N{}C", "NC1{}C0")


@dataclass(frozen=True)
class Layout:
    spatial_rank: int
    channels_last: bool
    blocked: bool

    @property
    def spatial_axes(self) -> slice:
        first = 1 if self.channels_last else 2
        return slice(first, first + self.spatial_rank)

    def spatial(self, index: Sequence[Size]) -> Shape:
        """Return the spatial part of an index or a shape."""
        return tuple(index[self.spatial_axes])

    def with_spatial(self, index: Sequence[Size], spatial: Sequence[Size]) -> Shape:
        """Return an index or a shape, with its spatial part replaced."""
        return (*index[: self.spatial_axes.start], *spatial, *index[self.spatial_axes.stop :])

    def channel(self, index: Sequence[Size]) -> Shape:
        """Return the channel part of an index or a shape: (C1, C0) if blocked, else (C,)."""
        return self.with_spatial(index, ())[1:]

    def join(self, batch: Size, channel: Sequence[Size], spatial: Sequence[Size]) -> Shape:
        """Make an index or a shape from its parts."""
        if self.channels_last:
            return (batch, *spatial, *channel)
        return (batch, channel[0], *spatial, *channel[1:])


def layout_of(x: te.Tensor, name: str, spatial_rank: int) -> Layout:
    """Return the layout called `name`, which must fit `x`. The 2-D names serve for every rank."""
    spellings = ["DHW"[-spatial_rank:], "HW", *(["L"] if spatial_rank == 1 else [])]
    kinds = {
        pattern.format(letters): kind
        for letters in spellings
        for kind, pattern in enumerate(_PATTERNS)
    }
    if not isinstance(name, str) or name not in kinds:
        legal = alternatives([repr(pattern.format(spellings[0])) for pattern in _PATTERNS])
        raise ArgumentError(f"layout is {name!r}; it must be {legal}")
    layout = Layout(spatial_rank, channels_last=kinds[name] == 1, blocked=kinds[name] == 2)
    rank = spatial_rank + 2 + layout.blocked
    if x.ndim != rank:
        raise ArgumentError(
            f"x has shape {show(shape_of(x))}, of rank {x.ndim}; "
            f"layout {_PATTERNS[kinds[name]].format(spellings[0])!r} needs rank {rank}"
        )
    return layout
