"""The benchmark's rows, read from the TOML files in `suites/`."""

import fnmatch
import tomllib
from collections.abc import Sequence
from importlib import resources
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

from opkiln.dsl.errors import ArgumentError

SUITES = ("main", "user", "irregular", "attention", "scan", "precision", "dense")

Step = Literal["forward", "train"]


class _Record(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class Goal(_Record):
    """The least speed-ups over the fastest peer that a group aims for."""

    mean: float
    worst: float


class Row(_Record):
    name: str
    group: str
    op: str  # in a module of declarations, or else in `opkiln.ops`; and in a module of forms
    # It is in `attention_forms`, or in `scan_declarations` and `scan_forms`. opkiln too is called
    # on torch tensors, under autograd.
    in_pytorch: bool = False
    shapes: list[tuple[int, ...]]
    dtypes: list[str] = ["float32"]  # one for all inputs, or one for each
    attrs: dict[str, Any] = {}
    # "train" is the forward result and the gradient of every floating input. Each step becomes a
    # row of its own.
    steps: list[Step] = ["forward"]
    constants: list[int] = []  # in the forward step
    ranges: dict[int, tuple[float, float]] = {}  # inputs that are uniform, not Gaussian
    batched: list[int] = [0]  # the inputs whose first axis is the batch
    image_axes: list[int] = []  # of the first input
    lengths: dict[int, list[int]] = {}  # by input, the axes that have one length
    figures: bool = False  # time run-time dimensions and a larger batch too, by default
    terms: int | None = None  # of the forward reductions, where counting the declared ones is wrong
    tolerance: float | None = None  # for peers, where the usual one is too tight for them
    kinks: bool = False  # rounding may put a few elements on the other side of a discontinuity
    is_loop: bool = False  # over time, which torch.compile takes minutes to unroll
    peers: bool = True
    goal: float | None = None

    @property
    def is_training(self) -> bool:
        return self.steps == ["train"]

    @property
    def is_quantised(self) -> bool:
        return "int8" in self.dtypes or "uint8" in self.dtypes

    @property
    def input_dtypes(self) -> list[str]:
        return self.dtypes if len(self.dtypes) > 1 else self.dtypes * len(self.shapes)


class _Suite(_Record):
    format: Literal[1]
    goals: dict[str, Goal] = {}
    rows: list[Row]


def goals() -> dict[str, Goal]:
    return {group: goal for suite in SUITES for group, goal in _read(suite).goals.items()}


def select(suites: Sequence[str], groups: Sequence[str], patterns: Sequence[str]) -> list[Row]:
    """Return the rows that pass every filter. An empty filter passes all."""
    check_choices("suite", suites, SUITES)
    rows = [step for suite in suites or SUITES for row in _read(suite).rows for step in _steps(row)]
    check_choices("group", groups, [row.group for row in rows])
    rows = [row for row in rows if not groups or row.group in groups]
    names = [row.name for row in rows]
    for pattern in patterns:
        if not fnmatch.filter(names, pattern):
            raise ArgumentError(f"no row matches {pattern!r}; there are {', '.join(names)}")
    return [row for row in rows if any(fnmatch.fnmatch(row.name, p) for p in patterns or ["*"])]


def check_choices(label: str, chosen: Sequence[str], allowed: Sequence[str]) -> None:
    for choice in chosen:
        if choice not in allowed:
            legal = ", ".join(dict.fromkeys(allowed))
            raise ArgumentError(f"{label} is {choice!r}; allowed are {legal}")


def _read(suite: str) -> _Suite:
    text = resources.files(__package__).joinpath("suites", f"{suite}.toml").read_text()
    return _Suite.model_validate(tomllib.loads(text))


def _steps(row: Row) -> list[Row]:
    if len(row.steps) == 1:
        return [row]
    training = {"name": f"{row.name}_train", "steps": ["train"], "constants": []}
    return [row.model_copy(update={"steps": ["forward"]}), row.model_copy(update=training)]
