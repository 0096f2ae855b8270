"""The program of a seed."""

from random import Random

from tests.dsl.programs import chains, motifs, scans
from tests.dsl.programs.program import Program
from tests.dsl.programs.writer import Writer

# Seeds take these in turn, so that a short range holds each.
OPENINGS = [
    motifs.general,
    motifs.contraction,
    motifs.convolution,
    motifs.streaming,
    motifs.scatter,
    motifs.half_product,
    motifs.window,
    motifs.rows,
    motifs.long_reduction,
    motifs.general,
    motifs.general,
    chains.chain,
    scans.scan,
]


def program_for(seed):
    """Return a motif followed by general stages, half the time with gathers and ragged sums."""
    random = Random(seed)
    writer = Writer(random, irregular=random.random() < 1 / 2)
    dtypes = OPENINGS[seed % len(OPENINGS)](writer)
    outputs = [list(writer.tensors)[-1]]
    if writer.chance(1 / 2):
        writer.stage()
        outputs = [*outputs[: writer.pick([0, 1])], list(writer.tensors)[-1]]
    sizes = {
        extent: f"{extent} = x{position}.shape[{axis}]"
        for position, (shape, _) in enumerate(writer.inputs)
        for axis, extent in enumerate(shape)
        if extent in writer.sizes
    }
    parameters = ", ".join(f"x{i}" for i in range(len(writer.inputs)))
    lines = [*sizes.values(), *writer.lines, f"return {', '.join(outputs)}"]
    source = "\n    ".join([f"def program({parameters}):", *lines])
    if "te.power" in source:  # te has none for bfloat16
        dtypes = [dtype for dtype in dtypes if dtype != "bfloat16"]
    data = writer.pick(["gaussian", "gaussian", "ties", "special"])
    if data == "special" and "te.exp" in source and writer.chance(3 / 4):
        data = "rare"  # or a sum of so many would always be NaN
    return Program(source, writer.pick(dtypes), tuple(writer.inputs), writer.sizes, data, seed)
