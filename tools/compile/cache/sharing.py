"""Tuning records as JSON lines, for a team to share."""

from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, ValidationError

from opkiln.dsl.errors import ArgumentError
from opkiln.tools.compile.cache.records import Record

_Seconds = Annotated[float, Field(gt=0, allow_inf_nan=False)]


class _Line(BaseModel):
    format: Literal[1]
    key: str
    operator: str
    config: str
    seconds: _Seconds
    heuristic_seconds: _Seconds


def write_lines(path: Path, records: Iterable[Record]) -> None:
    lines = [_Line(format=1, **record._asdict()).model_dump_json() + "\n" for record in records]
    path.write_text("".join(lines), encoding="utf-8")


def read_lines(path: Path) -> list[Record]:
    lines = path.read_bytes().removeprefix(b"\xef\xbb\xbf").splitlines()
    return [_parse(line, f"{path}:{i}") for i, line in enumerate(lines, 1) if line.strip()]


def _parse(line: bytes, place: str) -> Record:
    try:
        fields: Any = _Line.model_validate_json(line).model_dump(exclude={"format"})
    except ValidationError as error:
        problem = error.errors()[0]
        cause = ": ".join([*map(str, problem["loc"]), problem["msg"]])
        raise ArgumentError(f"{place} is not a record of format 1 ({cause})") from None
    return Record(**fields)
