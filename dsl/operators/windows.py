"""Sliding windows: the padding rules, the number of windows and the cells that each covers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from tvm import tirx

from opkiln.dsl.errors import ArgumentError
from opkiln.dsl.operators.arguments import is_integer, is_sequence
from opkiln.dsl.operators.sizes import (
    Requirements,
    Size,
    ceil_div,
    is_known,
    is_static,
    larger,
    show,
    smaller,
)

Padding: TypeAlias = int | str | Sequence[int | Sequence[int]]
AxisPadding: TypeAlias = tuple[int, int] | Literal["same"]


@dataclass(frozen=True, eq=False)
class Window:
    """`count` windows of `kernel` taps along one axis of `size` cells."""

    size: Size
    kernel: Size
    stride: int
    dilation: int
    before: Size
    after: Size
    count: Size
    ceil_mode: bool = False

    @property
    def span(self) -> Size:
        return _span(self.kernel, self.dilation)

    @property
    def starts_outside(self) -> bool:
        return not is_known(self.before, 0)

    @property
    def ends_outside(self) -> bool:
        end = self.cell(self.count - 1, self.kernel - 1)
        if is_static(end, self.size):
            return end >= self.size
        return self.ceil_mode or not is_known(self.after, 0)

    def cell(self, window: Size, tap: Size) -> Size:
        """Return the cell under a tap. Padding lies below 0 and from `size` on."""
        return window * self.stride + tap * self.dilation - self.before

    def inside(self, cell: tirx.Expr) -> list[tirx.Expr]:
        """Return the conditions for `cell` to be no padding, less those that always hold."""
        conditions = [cell >= 0] if self.starts_outside else []
        return [*conditions, cell < self.size] if self.ends_outside else conditions

    def taps(self, window: tirx.Expr, *, include_padding: bool) -> Size:
        """Count the taps of a window, leaving out those that hang over the padding."""
        start = self.cell(window, 0)
        first, stop = 0, self.kernel
        if self.starts_outside and not include_padding:
            first = ceil_div(larger(0 - start, 0), self.dilation)
        if self.ends_outside and (self.ceil_mode or not include_padding):
            limit = self.size + self.after if include_padding else self.size
            stop = ceil_div(smaller(limit - start, self.span), self.dilation)
        return stop - first


def slide(
    sizes: Sequence[Size],
    kernel: Sequence[Size],
    stride: Sequence[int],
    dilation: Sequence[int],
    padding: Padding,
    requirements: Requirements,
    *,
    ceil_mode: bool = False,
) -> list[Window]:
    """Return the windows along each spatial axis."""
    windows = []
    pads = _parse_padding(padding, len(sizes))
    for axis, (size, taps, step, gap, pad) in enumerate(
        zip(sizes, kernel, stride, dilation, pads, strict=True)
    ):
        span = _span(taps, gap)
        if pad == "same":
            count = ceil_div(size, step)
            total = span - 1 if step == 1 else larger((count - 1) * step + span - size, 0)
            windows.append(Window(size, taps, step, gap, total // 2, total - total // 2, count))
            continue
        before, after = pad
        padded = size + (before + after)
        longest = padded + (step - 1) if ceil_mode else padded  # a partial window may be the first
        requirements.add(
            longest >= span,
            f"kernel is {show(kernel)}: its window of {show(span)} cells on spatial axis {axis} "
            f"is larger than the padded input, and may span at most {show(longest)}",
        )
        count = (padded - span) // step + 1
        if ceil_mode:
            # A last, partial window is added only if it starts before the trailing padding.
            count = smaller((longest - span) // step + 1, ceil_div(size + before, step))
        windows.append(Window(size, taps, step, gap, before, after, count, ceil_mode))
    return windows


def require_real_cells(
    windows: Sequence[Window], padding: Padding, requirements: Requirements
) -> None:
    """Refuse pooling windows that cover nothing but padding."""
    for axis, window in enumerate(windows):
        message = (
            f"padding is {padding!r}, which leaves a window on spatial axis {axis} with no real "
            f"cell; it must be below the window's size, {window.span}, and a tap of every "
            "window must fall on the input"
        )
        if not is_static(window.before, window.after):
            # Run-time "same" padding: only a gap between taps could skip the whole input.
            if window.dilation > 1 and window.kernel > 1:
                requirements.add(window.size >= window.dilation, message)
            continue
        requirements.add(max(window.before, window.after) < window.span, message)
        # Of the windows that start in the padding, the first to reach each cell decides.
        first_to_reach = {
            window.cell(index, 0) % window.dilation: index
            for index in reversed(range(ceil_div(window.before, window.stride)))
        }
        for cell, index in first_to_reach.items():
            requirements.add(larger(window.size - cell, index + 1 - window.count) >= 1, message)


def from_sides(padding: Padding) -> Padding:
    """Return `padding` by axis, reading a flat four as AKG does: (top, bottom, left, right)."""
    if isinstance(padding, Sequence) and len(padding) == 4 and all(map(is_integer, padding)):
        sides: Any = padding
        return (tuple(sides[:2]), tuple(sides[2:]))
    return padding


def _span(kernel: Size, dilation: int) -> Size:
    return (kernel - 1) * dilation + 1


def _parse_padding(padding: Any, rank: int) -> list[AxisPadding]:
    if isinstance(padding, str) and padding.lower() in ("same", "valid"):
        return ["same" if padding.lower() == "same" else (0, 0)] * rank
    entries = list(padding) if is_sequence(padding) else [padding] * rank
    if len(entries) == 2 * rank and all(map(is_integer, entries)):
        pairs = list(zip(entries[::2], entries[1::2], strict=True))
        raise ArgumentError(
            f"padding is {padding!r}, and libraries disagree on the order of a flat list; "
            f"write a (before, after) pair per axis, such as {pairs}"
        )
    sides = [tuple(entry) if is_sequence(entry) else (entry, entry) for entry in entries]
    if len(sides) != rank or not all(len(s) == 2 and all(map(is_integer, s)) for s in sides):
        raise ArgumentError(
            f"padding is {padding!r}; it must be an integer, {rank} of them, a (before, after) "
            "pair per spatial axis, 'same' or 'valid'"
        )
    if any(int(side) < 0 for pair in sides for side in pair):
        raise ArgumentError(f"padding is {padding!r}; it must be at least 0 on every side")
    return [(int(before), int(after)) for before, after in sides]
