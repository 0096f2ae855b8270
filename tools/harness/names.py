"""Find the functions that a case file or a command line names."""

import inspect
import pkgutil
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from opkiln import ops
from opkiln.dsl import process
from opkiln.dsl.errors import ArgumentError
from opkiln.dsl.te.trace import name_of
from opkiln.tools.harness.cases import nearest


def find_operator(name: str, folder: Path, attributes: Iterable[str]) -> Callable[..., Any]:
    """Return one of `opkiln.ops`, or a `module:function`. It must take all of `attributes`."""
    if ":" not in name and name not in ops.__all__:
        raise ArgumentError(
            f"op is {name!r}, which is neither in opkiln.ops nor written as module:function"
            f"{nearest(name, ops.__all__)}"
        )
    fn = find_function("op", name, folder) if ":" in name else getattr(ops, name)
    parameters = inspect.signature(fn).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    for key in attributes:
        if key not in parameters and not takes_any:
            raise ArgumentError(f"{name_of(fn)} has no attribute {key!r}{nearest(key, parameters)}")
    return fn


def find_function(key: str, name: str, folder: Path) -> Callable[..., Any]:
    """Import `module:function`, where the module may lie in `folder` or the working directory."""
    process.import_from([str(folder.resolve()), str(Path.cwd())])
    module_name, _, attribute = name.partition(":")
    if not module_name or not attribute:
        raise ArgumentError(f"{key} is {name!r}; it must be written as module:function")
    try:
        module = pkgutil.resolve_name(f"{module_name.removesuffix('.py')}:")
    except Exception as error:
        raise ArgumentError(
            f"{key} is {name!r}, but {module_name} could not be imported from {folder.resolve()}: "
            f"{type(error).__name__}: {error}"
        ) from error
    functions = dict(inspect.getmembers(module, callable))
    if attribute not in functions:
        raise ArgumentError(
            f"{key} is {name!r}, but {module_name} has no such function"
            f"{nearest(attribute, functions)}"
        )
    return functions[attribute]
