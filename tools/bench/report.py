"""Show results as tables and as a chart."""

from collections.abc import Iterable
from pathlib import Path

from rich import box
from rich.table import Table

from opkiln.tools.bench.peers import PEERS
from opkiln.tools.bench.results import Results, RowResult, ratio
from opkiln.tools.console import results_console


def print_results(results: Results) -> None:
    console = results_console()
    roofline = results.roofline
    rates = [f"{rate / 1e9:.0f} at {size >> 20} MiB" for size, rate in roofline.bandwidths.items()]
    console.print(f"{results.machine}, {results.threads} threads")
    console.print(f"peak {roofline.peak_flops / 1e9:.0f} GFLOP/s; GB/s: {', '.join(rates)}")
    console.print(f"a call of a tiny kernel takes {results.call_seconds * 1e6:.1f} microseconds")
    for table in (_rows(results), _groups(results), _figures(results)):
        if table.row_count:
            console.print(table)
    for name, packages in results.missing_peers.items():
        console.print(f"{PEERS[name].title} was left out; not installed: {', '.join(packages)}")
    for row in results.rows:
        for line in _failures(row):
            console.print(line)


def progress_line(row: RowResult) -> str:
    line = f"{row.name}: {_number(row.opkiln['fixed'].seconds, 1e3)} ms"
    return f"{line}, {_times(row.speedup)}" if row.speedup else line


def draw(results: Results, path: Path) -> None:
    """Draw each row's speed-up over its fastest peer, on a logarithmic axis."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 1.5 + 0.22 * len(results.rows)), layout="constrained")
    axes = figure.subplots()
    for group in results.groups:
        bars = {r.name: r.speedup for r in results.rows if r.group == group and r.speedup}
        label = f"{group}: {_times(results.groups[group].mean)}"
        drawn = axes.barh(list(bars), [s - 1 for s in bars.values()], left=1, label=label)
        axes.bar_label(drawn, list(map(_times, bars.values())), padding=2, fontsize=7)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.use_sticky_edges = False
    axes.margins(x=0.1, y=0.01)
    axes.invert_yaxis()
    axes.tick_params(axis="y", labelsize=8)
    axes.set_xlabel(
        f"fastest peer's time over opkiln's ({results.machine}, {results.threads} threads)"
    )
    if results.groups:
        figure.legend(title="geometric mean", loc="outside upper center", ncols=3)
    figure.savefig(path, dpi=150)


def _rows(results: Results) -> Table:
    peers = [name for name in PEERS if any(name in row.peers for row in results.rows)]
    titles = [f"{PEERS[name].title} ms" for name in peers]
    fused = ["as one kernel"] if any("fused" in row.opkiln for row in results.rows) else []
    table = _table(
        "row", "opkiln ms", *fused, *titles, "speed-up", "of roofline", "build s", "workspace"
    )
    for row in results.rows:
        ours = row.opkiln["fixed"]
        goal = f" (goal {row.goal:g}x)" if row.goal else ""
        table.add_row(
            row.name,
            "FAILED" if ours.error else _number(ours.seconds, 1e3),
            *(_number(row.kernel.seconds, 1e3) if "fused" in row.opkiln else "" for _ in fused),
            *(_number(row.peers[name].seconds, 1e3) if name in row.peers else "" for name in peers),
            _times(row.speedup) + goal,
            _percent(ratio(row.floor_seconds, ours.seconds)),
            _number(ours.build_seconds),
            _percent(ratio(row.kernel.workspace_bytes, row.array_bytes)),
        )
    table.caption = "The workspace is given as a part of the size of the inputs and outputs."
    return table


def _groups(results: Results) -> Table:
    table = _table("group", "rows", "geometric mean", "goal", "worst row", "goal")
    for name, group in results.groups.items():
        goal = group.goal
        table.add_row(
            name,
            str(group.rows),
            _times(group.mean),
            _times(goal.mean if goal else None),
            _times(group.worst),
            _times(goal.worst if goal else None),
        )
    return table


def _figures(results: Results) -> Table:
    table = _table(
        "row", "run-time batch", "run-time image", "run-time length", "10x batch", "its workspace"
    )
    table.caption = "Each is given over that of the row as it stands, in one kernel."
    for row in results.rows:
        if row.opkiln.keys() - {"fixed", "fused"}:
            fixed, larger = row.kernel, row.opkiln.get("larger")
            sides = [row.opkiln.get(variant) for variant in ("batch", "image", "length", "larger")]
            table.add_row(
                row.name,
                *(_times(ratio(side.seconds, fixed.seconds)) if side else "" for side in sides),
                _times(ratio(larger.workspace_bytes, fixed.workspace_bytes)) if larger else "",
            )
    return table


def _failures(row: RowResult) -> Iterable[str]:
    sides = {f"opkiln ({variant})": side for variant, side in row.opkiln.items()}
    sides |= {PEERS[name].title: side for name, side in row.peers.items()}
    return (f"{row.name}, {title}: {side.error}" for title, side in sides.items() if side.error)


def _table(first: str, *others: str) -> Table:
    table = Table(first, box=box.SIMPLE_HEAD, caption_justify="left")
    for title in others:
        table.add_column(title, justify="right")
    return table


def _number(value: float | None, scale: float = 1) -> str:
    return "-" if value is None else f"{float(f'{value * scale:.3g}'):g}"


def _times(value: float | None) -> str:
    return "-" if value is None else f"{value:.2f}x"


def _percent(value: float | None) -> str:
    return "-" if value is None else f"{value:.0%}"
