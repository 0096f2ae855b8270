"""Stages with the structure that the special rules look for, which general stages seldom have.

Each function adds its stages to a `Writer`, and returns the dtypes that suit them.
"""

from tests.dsl.programs.writer import REDUCERS, UNARY

DTYPES = ["float32", "float32", "float64", "float16", "bfloat16"]
SIDES = [8, 9, 12, 16, 17, 24, 33, 40]
MAX_TERMS = 30_000
PAIRINGS = ["({0} * {1})", "({0} + {1})", "te.abs({0} - {1})", "te.min({0}, {1})"]


def general(writer):
    writer.start()
    for _ in range(writer.pick([2, 1, 3])):
        writer.stage()
    return DTYPES


def scatter(writer):
    writer.start()
    if writer.chance(1 / 2):
        writer.stage()
    writer.add_stage(*writer.scatter())
    return DTYPES


def contraction(writer):
    """Any reducer over any pairing of two sides, with prologues and conditions."""
    is_product = writer.chance(1 / 2)
    reducer = "te.sum" if is_product else writer.pick(REDUCERS)
    _contract(writer, reducer, PAIRINGS[0] if is_product else writer.pick(PAIRINGS), 1 / 4)
    return DTYPES


def half_product(writer):
    _contract(writer, "te.sum", PAIRINGS[0], 0)
    return ["float16"]


def convolution(writer):
    """A dense float32 convolution, in any layout."""
    channels, filters = writer.pick([2, 3, 4, 8, 17]), writer.pick([2, 5, 8, 16, 19])
    rank, batch = writer.pick([1, 2, 2]), _extent(writer, [1, 1, 2])
    room = 2 * MAX_TERMS / (channels * filters * writer.size(batch))
    outputs, taps, cells, guards = _window(writer, rank, room, [2, 3, 3, 3, 4, 5, 7])
    tap_axes = {k: (k, extent) for k, extent in taps.items()}
    channel = (f"k{rank}", channels)
    shape, is_last = (batch, *outputs, filters), writer.chance(1 / 2)
    image = [("i0", batch), *([*cells, channel] if is_last else [channel, *cells])]
    weights = [(f"i{rank + 1}", filters), channel, *tap_axes.values()]
    x, w = _operand(writer, image, shuffle=False), _operand(writer, weights)
    if guards and writer.chance(1 / 2):
        x, guards = f"te.if_then_else(tirx.all({', '.join(guards)}), {x}, c(0))", []
    taps[channel[0]] = channels
    _reduce(writer, "te.sum", f"{x} * {w}", shape, taps, guards)
    return ["float32"]


def window(writer):
    """A pool or a depthwise filter."""
    planes = _extent(writer, [1, 2, 3])
    outputs, taps, cells, guards = _window(writer, 2, MAX_TERMS / 3, [3, 3, 4, 5])
    value = _operand(writer, [("i0", planes), *cells], shuffle=False)
    if writer.chance(1 / 2):
        value = writer.pick(PAIRINGS).format(value, _operand(writer, taps.items()))
    _reduce(writer, writer.pick(REDUCERS), value, (planes, *outputs), taps, guards)
    return DTYPES


def streaming(writer):
    """A reduction over a contraction that its run-time dimensions make too large to store."""
    extents = [writer.dimension(writer.pick(sizes)) for sizes in ([2, 7, 19], [9, 21, 53, 101])]
    extents = writer.random.sample([*extents, writer.pick([3, 4, 5])], 3)
    axes, depth = list(writer.axes(extents).items()), ("k0", writer.pick([8, 9, 12]))
    # The fixed axis goes with the last, or an operand would be as large as the contraction.
    axes.sort(key=lambda axis: axis[1] in writer.sizes)
    sides = _operand(writer, [*axes[:2], depth]), _operand(writer, [axes[2], depth])
    value = writer.pick([PAIRINGS[0], *PAIRINGS]).format(*sides)
    inner = _reduce(writer, "te.sum", value, extents, dict([depth]))
    # Without a run-time axis in the reduction, the result is seldom small enough beside it.
    weights = [8 if extent in writer.sizes else 1 for extent in extents]
    index, (reduced,) = ["i0", "i1"], writer.random.choices(range(3), weights)
    index.insert(reduced, "k0")
    value = writer.pick(["{0}", *UNARY]).format(f"{inner}({', '.join(index)})")
    taps = {"k0": extents.pop(reduced)}
    _reduce(writer, writer.pick(REDUCERS), value, extents, taps)
    del writer.tensors[inner]  # a later reader or an output would have it stored
    return DTYPES


def rows(writer):
    """A reduction along rows, and a stage that uses each row's result, as a softmax does."""
    count, length = _extent(writer, [1, 3, 9, 20]), _extent(writer, [32, 33, 64, 100, 257])
    x = writer.add_input((count, length), "data")
    term = writer.pick(["{0}", *UNARY]).format(f"{x}(i0, k0)")
    total = _reduce(writer, writer.pick(REDUCERS), term, (count,), {"k0": length})
    value = writer.pick(PAIRINGS).format(f"{x}(i0, i1)", f"{total}(i0)")
    writer.add_stage((count, length), [f"return {value}"])
    return DTYPES


def long_reduction(writer):
    """Many terms for few outputs."""
    length = writer.pick([4099, 5000, 8192]) if writer.chance(3 / 4) else writer.dimension(777)
    shape = writer.pick([(), (2,), (3,)])
    value = _operand(writer, [*writer.axes(shape).items(), ("k0", length)], prologue=1 / 2)
    _reduce(writer, writer.pick(REDUCERS), value, shape, {"k0": length})
    return DTYPES


def _extent(writer, sizes):
    size = writer.pick(sizes)
    return writer.dimension(size) if writer.chance(1 / 6) else size


def _operand(writer, axes, *, shuffle=True, prologue=0):
    """Return a read of a new input, given an index and an extent for each of its axes."""
    axes = writer.random.sample(list(axes), len(axes)) if shuffle else axes
    name = writer.add_input([extent for _, extent in axes], "data")
    read = f"{name}({', '.join(index for index, _ in axes)})"
    return writer.pick(UNARY).format(read) if writer.chance(prologue) else read


def _reduce(writer, reducer, value, shape, taps, guards=()):
    return writer.add_stage(*writer.fold(reducer, value, shape, taps, writer.declare(taps), guards))


def _contract(writer, reducer, pairing, prologue):
    if writer.chance(1 / 8):  # deep enough to be summed in parts
        shape, depth = [8, writer.pick([8, 9])], [writer.pick([300, 1030])]
    else:
        shape = [*writer.pick([[], [], [2]]), _extent(writer, SIDES), _extent(writer, SIDES)]
        fitting = [[k] for k in [5, *SIDES, 70] if k * writer.points(shape) <= MAX_TERMS]
        depth = writer.pick([*fitting, [3, 5]])
        depth[0] = _extent(writer, depth[:1])
    shape = writer.random.sample(shape, len(shape))
    *batch, row, column = sorted(writer.axes(shape).items(), key=lambda axis: axis[1] != 2)
    taps = {f"k{i}": extent for i, extent in enumerate(depth)}
    left = _operand(writer, [*batch, row, *taps.items()], prologue=prologue)
    shared = batch if writer.chance(1 / 2) else []
    right = _operand(writer, [*shared, column, *taps.items()], prologue=prologue)
    guards = [f"k0 <= {writer.pick([row, column])[0]}"] if writer.chance(1 / 5) else []
    _reduce(writer, reducer, pairing.format(left, right), shape, taps, guards)


def _window(writer, rank, room, lengths):
    """Return the extents, taps, cells and guards of a window that slides along axes 1 to `rank`.

    Its outputs and taps together make about `room` terms at most.
    """
    outputs, taps, cells, guards = [], {}, [], []
    for axis in range(rank):
        length = writer.pick(lengths)
        stride, dilation = writer.pick([(1, 1), (1, 1), (1, 1), (1, 1), (2, 1), (1, 2)])
        count = writer.pick([n for n in [4, 6, *SIDES] if n * length <= room ** (1 / rank)] or [4])
        before, after = (writer.pick([0, length // 2]) for _ in range(2))
        extent = (count - 1) * stride + (length - 1) * dilation + 1 - before - after
        tap = f"k{axis}" if writer.chance(3 / 4) else f"({length - 1} - k{axis})"
        cell = f"i{axis + 1} * {stride} + {tap} * {dilation} - {before}"
        outputs.append(count)
        taps[f"k{axis}"] = length
        cells.append((cell, extent))
        guards += [f"{cell} >= 0, {cell} < {extent}"] if before or after else []
    return outputs, taps, cells, guards
