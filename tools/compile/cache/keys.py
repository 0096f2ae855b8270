"""Digests that are the same in every process."""

import dataclasses
import functools
import hashlib
import json
import os
from collections.abc import Set
from pathlib import Path
from typing import Any

import tvm
import tvm_ffi

from opkiln.schedules.interface.gpu import Gpu
from opkiln.schedules.interface.limits import Limits
from opkiln.schedules.interface.machine import Machine
from opkiln.targets.cpu.processor import Processor

_ROOT = Path(__file__).parents[3]
_COMPILER = ("dsl", "schedules", "targets")
# These follow from the rest of a processor, and the keys of stored tuning records lack them.
_UNKEYED_EXTENSIONS = frozenset(
    {"lse", "rdm", "fp16fml", "sve2", "i8mm", "bf16", "amx-tile", "amx-int8", "amx-bf16"}
)


def digest(*parts: Any) -> str:
    """Return a digest of plain values, and of sets and dataclasses of them."""
    text = json.dumps(parts, default=_plain, sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:32]


@functools.cache
def compiler_digest() -> str:
    """Return a digest of the compiler's source, as its version stays the same between commits."""
    sources = hashlib.sha256()
    for package in _COMPILER:
        for folder, subfolders, files in os.walk(os.path.join(_ROOT, package)):
            subfolders[:] = sorted(set(subfolders) - {"__pycache__"})
            for name in sorted(name for name in files if not name.startswith(".")):
                with open(os.path.join(folder, name), "rb", buffering=0) as file:
                    sources.update(file.read())
    return digest(sources.hexdigest(), tvm.__version__, tvm_ffi.__version__)


def _plain(value: Any) -> Any:
    if isinstance(value, Set):
        return sorted(value)
    if isinstance(value, Processor):
        value = dataclasses.replace(value, extensions=value.extensions - _UNKEYED_EXTENSIONS)
    fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Machine):  # these too follow from the rest
        del fields["instructions"], fields["has_avx512"], fields["nontemporal_megabytes"]
    if isinstance(value, Limits) and value.weight_growth is None:
        del fields["weight_growth"]  # stored keys lack it
    if isinstance(value, Gpu):
        del fields["level"]  # it follows from the target's architectures
    if isinstance(value, Limits) and not value.tf32:
        del fields["tf32"]
    return fields
