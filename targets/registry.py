"""Find the target that a name or a TVM target dict stands for."""

import importlib
from collections.abc import Mapping
from typing import Any

import tvm

from opkiln.dsl.errors import ArgumentError, ArgumentTypeError
from opkiln.targets.interface.target import Target

# By kind, the module whose `create(options)` makes the target. Only those in use are imported.
_MODULES = {
    "llvm": "opkiln.targets.cpu.target",
    "cuda": "opkiln.targets.cuda.target",
    "cuda-emu": "opkiln.targets.cuda.target",
}


def resolve(target: Any) -> Target:
    if isinstance(target, tvm.target.Target):
        target = dict(target.export())
    options = {"kind": target} if isinstance(target, str) else target
    allowed = f"allowed are {', '.join(map(repr, _MODULES))}, or a TVM target dict of such a kind"
    if not isinstance(options, Mapping):
        raise ArgumentTypeError(f"target is {target!r}; {allowed}")
    kind = options.get("kind")
    if not isinstance(kind, str) or kind not in _MODULES:
        raise ArgumentError(f"target is {target!r}; {allowed}")
    return importlib.import_module(_MODULES[kind]).create(options)
