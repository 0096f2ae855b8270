"""A `torch.nn.Module` in a declaration: a stand-in for it, whose tensors are `te.Tensor`s."""

import functools
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import MethodType
from typing import Any

TENSOR_TABLES = ("_parameters", "_buffers")

_held: dict[int, "Held"] = {}


class Held:
    """A module that is an op's argument. It holds the module's parts, and lets the module go."""

    def __init__(self, module: Any) -> None:
        self.kind, self.fields = type(module), vars(module)
        self.is_read_as_numbers = False  # a declaration took values out of its tensors


def held(module: Any) -> Held:
    if id(module) not in _held:
        _held.setdefault(id(module), Held(module))
        weakref.finalize(module, _held.pop, id(module), None)
    found = _held[id(module)]
    found.kind = type(module)  # a parametrisation changes it
    return found


def is_module(value: Any) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].nn.Module)


def named_tensors(module: Any, prefix: str) -> list[tuple[str, Any]]:
    """Return the parameters and buffers of `module` and its parts. torch.compile traces this."""
    tables = [*module._parameters.items(), *module._buffers.items()]
    found = [(f"{prefix}.{name}", tensor) for name, tensor in tables if tensor is not None]
    for name, part in module._modules.items():
        if part is not None:
            found += named_tensors(part, f"{prefix}.{name}")
    return found


def all_fields(fields: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Yield the attributes of a module, and those of each of its parts."""
    yield fields
    for part in fields["_modules"].values():
        yield from () if part is None else all_fields(vars(part))


def stand_ins(modules: Mapping[Any, Held], tensors: Mapping[str, Any] | None) -> dict[Any, Any]:
    """Return a shallow copy of each module, which holds `tensors` under their dotted names.

    For None it holds the module's own parameters, and copies of its buffers.
    """
    made: dict[int, Any] = {}

    def copy(kind: type, fields: dict[str, Any], prefix: str) -> Any:
        if id(fields) in made:
            return made[id(fields)]
        made[id(fields)] = object.__new__(kind)
        own = vars(made[id(fields)])
        own.update({k: v.copy() if type(v) in (dict, list) else v for k, v in fields.items()})
        own.pop("_compiled_call_impl", None)
        for table in TENSOR_TABLES:
            own[table] = {
                name: _tensor(tensor, f"{prefix}.{name}", table, tensors)
                for name, tensor in fields[table].items()
            }
        own["_modules"] = {
            name: None if part is None else copy(type(part), vars(part), f"{prefix}.{name}")
            for name, part in fields["_modules"].items()
        }
        return made[id(fields)]

    twins = {slot: copy(module.kind, module.fields, str(slot)) for slot, module in modules.items()}
    for twin in made.values():
        vars(twin).update({name: _rebound(value, made) for name, value in vars(twin).items()})
    return twins


def frozen(fn: Any) -> Callable[..., Any]:
    """Return `fn` with the tensors of its own module, if it has one, as constants."""
    if (owner := fn._owner if hasattr(type(fn), "_declare") else owner_of(fn)) is None:
        return fn
    tensors = {name: tensor.detach() for name, tensor in named_tensors(owner, "0")}

    @functools.wraps(fn, updated=())
    def declare(*args: Any, **kwargs: Any) -> Any:
        twin = stand_ins({0: held(owner)}, tensors)[0]
        return _rebound(fn, {id(vars(owner)): twin})(*args, **kwargs)

    declare.__name__ = getattr(fn, "__name__", type(fn).__name__)
    return declare


def tensors_of(values: Iterable[Any]) -> list[Any]:
    """Return the tensors of the modules among `values`, each once."""
    found = [t for value in values if is_module(value) for _, t in named_tensors(value, "")]
    return list({id(tensor): tensor for tensor in found}.values())


def owner_of(fn: Callable[..., Any]) -> Any:
    """Return the module that `fn` is, or is a method of, else None."""
    owner = fn.__self__ if isinstance(fn, MethodType) else fn
    return owner if is_module(owner) else None


def bound_to(fn: Callable[..., Any], owner: Any) -> Callable[..., Any]:
    """Return `fn`, which has an owner, for another."""
    return MethodType(fn.__func__, owner) if isinstance(fn, MethodType) else owner


def _tensor(own: Any, name: str, table: str, tensors: Mapping[str, Any] | None) -> Any:
    if tensors is not None:
        return tensors.get(name, own)
    return own.clone() if table == "_buffers" and own is not None else own


def _rebound(value: Any, made: Mapping[int, Any]) -> Any:
    """Return an attribute with stand-ins for the modules that it refers to."""
    if type(value) in (list, tuple):
        return type(value)(_rebound(item, made) for item in value)
    is_op = hasattr(type(value), "_declare")
    owner = value._owner if is_op else owner_of(value)
    if owner is None or (twin := made.get(id(vars(owner)))) is None:
        return value
    return functools.partial(_declared, value, twin) if is_op else bound_to(value, twin)


def _declared(op: Any, owner: Any, /, *args: Any, **kwargs: Any) -> Any:
    return op._declare(args, kwargs, owner)
