"""The messages between a search and a server: JSON, and the bytes of arrays."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np
from pydantic import TypeAdapter

from opkiln.dsl.dtypes import numpy_dtype
from opkiln.dsl.errors import ArgumentError
from opkiln.targets.interface.image import Image
from opkiln.targets.interface.target import Target
from opkiln.tools.tuning.stopwatch import Experiment

# The functions of a server. Their names hold the version of this protocol.
DESCRIBE, PREPARE, RACE = "opkiln.1.describe", "opkiln.1.prepare", "opkiln.1.race"


def parse_address(text: Any, label: str) -> tuple[str, int]:
    host, _, port = str(text).rpartition(":")
    if not host or not port.isdecimal() or not 0 < int(port) < 2**16:
        raise ArgumentError(f"{label} is {text!r}; it must be HOST:PORT, as in 127.0.0.1:9190")
    return host, int(port)


def dump_target(target: Target) -> str:
    return TypeAdapter(type(target)).dump_json(target).decode()


def parse_target(text: str, like: Target) -> Target:
    return TypeAdapter(type(like)).validate_json(text)


def dump_experiment(experiment: Experiment) -> list[Any]:
    header = {
        "target": dump_target(experiment.target),
        "heuristic": experiment.heuristic.to_json(),
        "shapes": experiment.shapes,
        "constants": sorted(experiment.constants),
        "arrays": list(experiment.arrays),
    }
    return [json.dumps(header), *(array.tobytes() for array in experiment.arrays.values())]


def parse_experiment(text: str, contents: Sequence[bytes], like: Target) -> Experiment:
    header = json.loads(text)
    heuristic, shapes = Image.from_json(header["heuristic"]), list(map(tuple, header["shapes"]))
    dtypes = [numpy_dtype(buffer.dtype) for buffer in heuristic.interface.buffers]
    arrays = {
        i: np.frombuffer(data, dtypes[i]).reshape(shapes[i]).copy()
        for i, data in zip(header["arrays"], contents, strict=True)
    }
    target = parse_target(header["target"], like)
    return Experiment(target, heuristic, shapes, frozenset(header["constants"]), arrays)
