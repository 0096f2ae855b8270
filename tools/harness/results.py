"""The options and results of a run of cases, and the files that record it."""

import dataclasses
import json
import math
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal
from xml.etree import ElementTree

from opkiln.tools.harness.cases import CUT_REMARK, SHIPPED, Case
from opkiln.tools.text import printable

FORMAT = 1

# "failed" is a wrong result; "error" is a case that could not be built or run.
Status = Literal["passed", "failed", "error", "crashed"]


@dataclass(frozen=True)
class Options:
    target: str = "llvm"
    seed: int = 0
    save: Path | None = None  # a folder for the arrays of failures
    timeout: float = 600


@dataclass(frozen=True)
class Result:
    file: str
    case: str
    status: Status
    replay: str
    message: str = ""
    error: float | None = None  # of the element that uses the most of its tolerance
    tolerance: float | None = None
    build_seconds: float | None = None
    run_seconds: float | None = None

    @classmethod
    def of(cls, case: Case, options: Options, status: Status, **fields: Any) -> "Result":
        words = ["opkiln", "verify", *([] if case.file.parent == SHIPPED else [str(case.file)])]
        words.append(f"--name={case.name.removesuffix(CUT_REMARK)}")
        words += ["--seed", str(options.seed), "--target", options.target]
        return cls(str(case.file), case.name, status, shlex.join(words), **fields)

    @property
    def explanation(self) -> str:
        return f"{self.file}, case {self.case!r}: {self.message}\nTo replay: {self.replay}"


def write_json(results: Sequence[Result], options: Options, path: Path) -> None:
    def plain(value: Any) -> Any:
        return None if isinstance(value, float) and not math.isfinite(value) else value

    cases = [{k: plain(v) for k, v in dataclasses.asdict(result).items()} for result in results]
    document = {"format": FORMAT, "target": options.target, "seed": options.seed, "cases": cases}
    path.write_text(json.dumps(document, indent=2) + "\n", encoding="utf-8")


def write_junit(results: Sequence[Result], path: Path) -> None:
    failures = sum(result.status == "failed" for result in results)
    errors = sum(result.status != "passed" for result in results) - failures
    counts = {"tests": str(len(results)), "failures": str(failures), "errors": str(errors)}
    root = ElementTree.Element("testsuites", counts)
    suite = ElementTree.SubElement(root, "testsuite", counts, name="opkiln verify")
    for result in results:
        seconds = (result.build_seconds or 0) + (result.run_seconds or 0)
        names = {"classname": Path(result.file).stem, "name": result.case}
        element = ElementTree.SubElement(suite, "testcase", names, time=f"{seconds:.3f}")
        if result.status != "passed":
            tag = "failure" if result.status == "failed" else "error"
            ElementTree.SubElement(element, tag, message=result.message).text = result.explanation
    for element in root.iter():  # ElementTree writes even what XML cannot hold
        element.attrib = {key: printable(value) for key, value in element.items()}
        element.text = element.text and printable(element.text)
    ElementTree.indent(root)
    ElementTree.ElementTree(root).write(path, encoding="utf-8", xml_declaration=True)
