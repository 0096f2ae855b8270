"""The format of case files, and their loading."""

import difflib
import fnmatch
import math
import re
import tomllib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PrivateAttr, ValidationError

from opkiln.dsl.dtypes import SUPPORTED
from opkiln.dsl.errors import ArgumentError

FORMAT = 1
MAX_FILE_BYTES = 16 * 2**20
SHIPPED = Path(__file__).parent / "shipped"
CUT_REMARK = " (batch cut to 1)"
_MOST_ELEMENTS = 1 << 20  # of a case for the emulator or a bundle

Data = Literal["gaussian", "relu", "integers", "nan"]
Step = Literal["forward", "train"]


def _lower(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def _words(value: Any) -> Any:
    """Return `value` as a list of lower-case words. One word stands for a list of one."""
    return [_lower(word) for word in (value if isinstance(value, list) else [value])]


def _dtype(value: Any) -> Any:
    if isinstance(value, str) and _lower(value) not in SUPPORTED:
        raise ValueError(f"{value!r} is not a dtype{nearest(value, SUPPORTED)}")
    return _lower(value)


Dtype = Annotated[str, BeforeValidator(_dtype)]
Size = Annotated[int, Field(ge=0)]
Bound = Annotated[float, Field(ge=0, allow_inf_nan=False)]


class _Table(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, frozen=True)


class Tolerance(_Table):
    op: str
    dtype: Dtype | None = None  # of the result; every floating one if left out
    rtol: Bound
    atol: Bound
    reason: str = ""


class Case(_Table):
    name: str = Field(min_length=1)
    op: str
    shapes: list[list[Size]] = Field(min_length=1)
    dtype: Annotated[list[Dtype], BeforeValidator(_words)] = ["float32"]
    attrs: dict[str, Any] = {}
    step: Annotated[Step, BeforeValidator(_lower)] = "forward"
    level: Size = 0
    build_shapes: list[list[Any]] | None = None
    constants: list[Size] = []
    data: Annotated[list[Data], BeforeValidator(_words), Field(min_length=1)] | None = None
    inputs: list[Any] | None = None
    prepare: str | None = None
    reference: str | None = None
    expect: Any = None
    rtol: Bound | None = None
    atol: Bound | None = None

    _file: Path = PrivateAttr()
    _tolerances: list[Tolerance] = PrivateAttr()

    @property
    def file(self) -> Path:
        return self._file

    def tolerance(self, dtype: str) -> tuple[float, float] | None:
        """Return the user's own (rtol, atol) for a result of `dtype`."""
        if self.rtol is not None or self.atol is not None:
            return self.rtol or 0.0, self.atol or 0.0
        rows = {row.dtype: (row.rtol, row.atol) for row in self._tolerances}
        return rows.get(dtype, rows.get(None))


class _File(_Table):
    format: int
    case: list[Case] = Field(min_length=1)
    tolerance: list[Tolerance] = []


def load(path: Path) -> list[Case]:
    """Return the cases of one file."""
    document = _read(path)
    version = document.get("format")
    if isinstance(version, int) and version != FORMAT:
        raise ArgumentError(f"{path}: format is {version}; this opkiln reads format {FORMAT}")
    try:
        file = _File.model_validate(document)
    except ValidationError as error:
        # A misspelt key is reported as unknown and as missing; the first says more.
        problems = sorted(error.errors(), key=lambda problem: problem["type"] == "missing")
        raise ArgumentError("\n".join(_explain(path, document, p) for p in problems[:10])) from None
    names: set[str] = set()
    for case in file.case:
        if case.name in names:
            raise ArgumentError(f"{path}: two cases are named {case.name!r}; give each its own")
        names.add(case.name)
        case._file = path
        case._tolerances = [row for row in file.tolerance if row.op == case.op]
    operators = {case.op for case in file.case}
    for row in file.tolerance:
        if row.op not in operators:
            raise ArgumentError(
                f"{path}: a tolerance is for {row.op!r}, which no case runs"
                f"{nearest(row.op, operators)}"
            )
    return file.case


def select(paths: Sequence[Path], patterns: Sequence[str], level: int | None) -> list[Case]:
    """Return the cases of `paths`, or the shipped ones, that match a pattern and `level`."""
    cases = [case for path in paths or sorted(SHIPPED.glob("*.toml")) for case in load(path)]
    names = [case.name for case in cases]
    wanted: set[str] = set() if patterns else set(names)
    for pattern in patterns:
        # A whole name picks one case alone, which a replay relies on.
        found = [pattern] if pattern in names else fnmatch.filter(names, f"*{pattern}*")
        if not found:
            raise ArgumentError(f"no case is named like {pattern!r}{nearest(pattern, names)}")
        wanted.update(found)
    chosen = [c for c in cases if c.name in wanted and (level is None or c.level <= level)]
    if not chosen:
        raise ArgumentError(f"none of the {len(wanted)} cases has a level of {level} or below")
    return chosen


def cut_down(case: Case) -> Case:
    """Return a large shipped case with a batch of one, under a name that says so; others as is."""
    batches = {shape[0] if shape else None for shape in case.shapes}
    is_large = sum(map(math.prod, case.shapes)) > _MOST_ELEMENTS
    if case.file.parent != SHIPPED or not is_large or len(batches) > 1 or case.build_shapes:
        return case
    shapes = [[1, *shape[1:]] for shape in case.shapes]
    return case.model_copy(update={"name": f"{case.name}{CUT_REMARK}", "shapes": shapes})


def nearest(word: str, legal: Iterable[str]) -> str:
    """Return the end of a message about a misspelt `word`."""
    options = list(legal)
    if close := difflib.get_close_matches(word.lower(), options, n=1, cutoff=0.5):
        return f"; did you mean {close[0]!r}?"
    return f"; allowed are {', '.join(options)}" if 0 < len(options) <= 20 else ""


def _read(path: Path) -> dict[str, Any]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(MAX_FILE_BYTES + 1)
        if len(text) > MAX_FILE_BYTES:
            raise ArgumentError(f"{path}: a case file may hold at most {MAX_FILE_BYTES >> 20} MiB")
        return tomllib.loads(text)
    except OSError as error:
        raise ArgumentError(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ArgumentError(f"{path}: the file is not UTF-8 text; save it as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        raise ArgumentError(f"{path}: not valid TOML: {error}") from None
    except RecursionError:
        raise ArgumentError(f"{path}: arrays are nested too deeply") from None


def _explain(path: Path, document: dict[str, Any], problem: Any) -> str:
    location, place = problem["loc"], str(path)
    model: type[_Table] = _File
    if len(location) > 2:
        kind, position, *location = location
        model = Case if kind == "case" else Tolerance
        name = document[kind][position].get("name")
        place += f", {kind} {name!r}" if isinstance(name, str) else f", {kind} {position + 1}"
    key = str(location[0]) + "".join(f"[{part}]" for part in location[1:])
    value = problem["input"]
    if problem["type"] == "extra_forbidden":
        return f"{place}: unknown key {key!r}{nearest(key, model.model_fields)}"
    if problem["type"] == "missing":
        hints = {"format": f"; begin the file with format = {FORMAT}", "case": "; add a [[case]]"}
        return f"{place}: the key {key!r} is missing{hints.get(key, '')}"
    if problem["type"] == "value_error":
        return f"{place}: {problem['ctx']['error']}"
    if problem["type"] == "literal_error":
        words = get_args(Step if key == "step" else Data)
        return f"{place}: {key} is {value!r}{nearest(str(value), words)}"
    if key in ("case", "tolerance") and isinstance(value, dict):
        return f"{place}: write [[{key}]], with two brackets, above each {key}"
    return f"{place}: {key} is {value!r}; {re.sub('^[A-Za-z]+ should', 'it must', problem['msg'])}"
