"""Count the benchmark's rows in the emulator, at a size that it can run, and look for spills.

Each row is also checked against PyTorch in float64. Spills are those of the row at its full size.
"""

import argparse
import fnmatch
import math
import re
import sys

import opkiln
from opkiln.targets.cuda.emulator.counts import Counts
from opkiln.tools.bench import data, reference, rows, subject
from opkiln.tools.runtime.counting import counts_of

ARCHITECTURES = ["sm_80", "sm_90", "sm_120"]
MULTIPROCESSORS, MOST_OPERATIONS, MOST_BYTES = 108, 40e6, 4e6


def build(row, target):
    shapes, dtypes = subject.arguments_of(row, row.shapes)
    return opkiln.build(subject.step_of(row), shapes, dtypes, attrs=row.attrs, target=target)


def halved(row, sizes, is_batch=False):
    """Return the row with about half of each extent in `sizes`, or None if it then fails."""
    halves = {n: n // 2 if is_batch else n // 32 * 16 + n % 16 for n in sizes}
    shapes = [
        tuple(
            halves.get(n, n) if not is_batch or (axis == 0 and position in row.batched) else n
            for axis, n in enumerate(shape)
        )
        for position, shape in enumerate(row.shapes)
    ]
    is_index = [dtype in ("int32", "int64") and not is_batch for dtype in row.input_dtypes]
    ranges = {
        position: (low, halves.get(high, high) if is_index[position] else high)
        for position, (low, high) in row.ranges.items()
    }
    smaller = row.model_copy(update={"shapes": shapes, "ranges": ranges})
    try:
        subject.operations(smaller)
    except (opkiln.Error, ValueError):
        return None
    return smaller


def cut_down(row):
    """Halve the batch, and then the longest axes, which keep their remainders by 16."""
    row = row.model_copy(update={"terms": None})
    while subject.operations(row) > MOST_OPERATIONS or subject.array_bytes(row) > MOST_BYTES:
        batch = row.shapes[row.batched[0]][0] if row.batched else 1
        sizes = sorted({n for shape in row.shapes for n in shape if n >= 48}, reverse=True)
        cuts = [([batch], True)] * (1 < batch <= 64 and len(row.shapes[0]) > 2) + [
            ([size], False) for size in sizes
        ]
        if row.op == "int4_linear":  # its sizes are multiples of each other
            cuts = [([*sizes, 32], False)] * (32 in row.shapes[-1])
        if (smaller := next(filter(None, (halved(row, *cut) for cut in cuts)), None)) is None:
            break
        row = smaller
    return row


def count(whole):
    """Return the sum of the counts of a row's kernels, and the conflicts of its products."""
    row = cut_down(whole)
    # The GPU shrinks with the row, so that the rules choose as they do at full size.
    share = MULTIPROCESSORS * subject.array_bytes(row) // subject.array_bytes(whole)
    kernel = build(row, {"kind": "cuda-emu", "multiprocessors": max(share, 1)})
    arrays = reference.arrays_of(row)
    results = kernel(*arrays)
    results = results if isinstance(results, tuple) else [results]
    data.check(row, results, reference.expected(row, arrays))
    counts = counts_of(kernel, kernel._built("be counted")[1], arrays)
    groups = [g for g in kernel.explain().split("\ngroup") if re.search("(tion|chain): chosen", g)]
    products = [counts[name] for name in re.findall(r"(kernel\d+): grid", "".join(groups))]
    total = Counts(*map(sum, zip(*counts.values(), strict=True)))
    return total, sum(each.bank_conflicts for each in products) if products else None


def spills(row):
    text = build(row, {"kind": "cuda", "arch": ARCHITECTURES}).explain()
    return sum(map(int, re.findall(r"(\d+) bytes spilled", text)))


def main():
    parser = argparse.ArgumentParser(
        "python -m tests.targets.cuda.counted_rows", description=__doc__
    )
    parser.add_argument("patterns", nargs="*", default=["*"], help="of the rows' names")
    parser.add_argument("--only", choices=["counts", "spills"])
    options, failed = parser.parse_args(), False
    print(f"{'row':30} sectors  by block  conflicts in products  tensor cores  bytes spilled")
    for row in rows.select([], [], []):
        if not any(fnmatch.fnmatch(row.name, pattern) for pattern in options.patterns):
            continue
        line = f"{row.name:30}"
        try:
            total, conflicts = count(row) if options.only != "spills" else (None, None)
            line += f"{total.sector_use:8.0%}{total.block_sector_use:10.0%}" if total else " " * 18
            line += f"{'-' if conflicts is None else conflicts:>23}"
            share = total.tensor_share if total and total.mmas else math.nan
            line += f"{share:14.0%}".replace("nan%", "   -")
            line += f"{spills(row):15}" if options.only != "counts" else ""
        except opkiln.Error as error:
            line, failed = f"{line} {error}", True
        print(line, flush=True)
    return failed


if __name__ == "__main__":
    sys.exit(main())
