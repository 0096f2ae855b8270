"""Derive a call's run-time dimensions and output shapes from the shapes of its inputs."""

from collections.abc import Mapping, Sequence

from opkiln.dsl.errors import ArgumentError
from opkiln.schedules.interface.formula import Formula, evaluate
from opkiln.schedules.interface.program import Buffer, Requirement


def match(
    inputs: Sequence[tuple[str, Sequence[Formula | None]]], shapes: Sequence[Sequence[int]]
) -> dict[str, int]:
    """Return the size of each dimension in the named patterns. None matches any extent."""
    sizes: dict[str, int] = {}
    sources: dict[str, str] = {}
    for (name, pattern), shape in zip(inputs, shapes, strict=True):
        if len(shape) != len(pattern) or any(
            isinstance(expected, int) and expected != extent
            for expected, extent in zip(pattern, shape, strict=True)
        ):
            raise ArgumentError(f"{name} has shape {tuple(shape)}; it must be {tuple(pattern)}")
        for expected, extent in zip(pattern, shape, strict=True):
            if isinstance(expected, str):
                source = sources.setdefault(expected, name)
                if sizes.setdefault(expected, extent) != extent:
                    raise ArgumentError(
                        f"{name} has shape {tuple(shape)}; it must be {tuple(pattern)}, "
                        f"where {expected!r} is {sizes[expected]} as in {source}"
                    )
    return sizes


def check_requirements(requirements: Sequence[Requirement], sizes: Mapping[str, int]) -> None:
    for requirement in requirements:
        if not evaluate(requirement.holds, sizes):
            raise ArgumentError(f"{requirement.message} ({_show(sizes)})")


def shape_of(output: Buffer, sizes: Mapping[str, int]) -> tuple[int, ...]:
    shape = tuple(evaluate(extent, sizes) for extent in output.shape)
    if any(extent < 0 for extent in shape):
        raise ArgumentError(f"output {output.name} would have shape {shape} ({_show(sizes)})")
    return shape


def _show(sizes: Mapping[str, int]) -> str:
    return "here " + ", ".join(f"{name} = {size}" for name, size in sizes.items())
