"""The public surface as plain data: names, signatures, and the flags of each command."""

import enum
import importlib
import inspect

import typer

import opkiln
from opkiln.tools.cli import app

MODULES = ("opkiln", "opkiln.ops", "opkiln.kernel_exec")
# The library makes these for the user, so their constructors are private.
NOT_CONSTRUCTED = ("Kernel", "Report", "Error", "Strategy", "op()", "Kernel.config")


def signatures():
    """By public name, each parameter as [name, kind, repr of its default]; None if not callable."""
    found = {}
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            found |= _entries(f"{module.__name__}.{name}", getattr(module, name))
    kernel = opkiln.build(opkiln.ops.sum, [(2,)])
    found |= {f"opkiln.Kernel.{name}": None for name in vars(kernel) if name[0] != "_"}
    found |= _entries("opkiln.Kernel.config", type(kernel.config))
    return found | _entries("opkiln.op()", type(opkiln.ops.sum))


def commands(command=None, path="opkiln"):
    """By command line, its arguments and flags."""
    command = command or typer.main.get_command(app)
    found = {path: [flag for p in command.params for flag in (*p.opts, *p.secondary_opts)]}
    for name, child in getattr(command, "commands", {}).items():
        found |= commands(child, f"{path} {name}")
    return found


def _entries(name, value):
    is_called = callable(value) and name.removeprefix("opkiln.") not in NOT_CONSTRUCTED
    found = {name: _parameters(value) if is_called else None}
    if isinstance(value, enum.EnumMeta):
        return found | {f"{name}.{member}": None for member in value.__members__}
    for member, attribute in vars(value).items() if isinstance(value, type) else ():
        if member[0] != "_" or member == "__call__":
            found[f"{name}.{member}"] = _parameters(attribute) if callable(attribute) else None
    return found


def _parameters(function):
    return [
        [p.name, p.kind.name, None if p.default is p.empty else repr(p.default)]
        for p in inspect.signature(function).parameters.values()
    ]
