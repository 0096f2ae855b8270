"""Digests that are the same in every process."""

import dataclasses
import functools
import hashlib
import json
from collections.abc import Set
from importlib import resources
from pathlib import Path
from typing import Any

import tvm
import tvm_ffi

_COMPILER = ("opkiln.dsl", "opkiln.schedules", "opkiln.targets")


def digest(*parts: Any) -> str:
    """Of plain values, and of sets and dataclasses of them."""
    text = json.dumps(parts, default=_plain, sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:32]


@functools.cache
def compiler_digest() -> str:
    """Of the code that makes an image. A version number stays the same between commits."""
    sources = hashlib.sha256()
    for package in _COMPILER:
        for path in sorted(Path(str(resources.files(package))).rglob("*.*")):
            if path.parent.name != "__pycache__" and path.is_file():
                sources.update(path.read_bytes())
    return digest(sources.hexdigest(), tvm.__version__, tvm_ffi.__version__)


def _plain(value: Any) -> Any:
    if isinstance(value, Set):
        return sorted(value)
    return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
