"""The values that a declaration has read, and a quick test of whether any has changed."""

import array
import collections.abc
import contextvars
import functools
import operator
import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from types import (
    BuiltinMethodType,
    CellType,
    FunctionType,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any

import numpy as np

from opkiln.tools.jit.captures.reads import Reads, is_compiler, is_library, names_of
from opkiln.tools.jit.modules import TENSOR_TABLES, Held, all_fields
from opkiln.tools.runtime.arrays import is_torch

_UNBOUND = object()
_ATOMS = (int, float, complex, str, bytes, bool, type(None), object)
_LARGEST_COMPARED_TENSOR = 64  # elements
_MAPPINGS = (dict, MappingProxyType)
_CONTAINERS = (list, set, collections.deque, collections.abc.MappingView, *_MAPPINGS)
_BUFFERS = (np.ndarray, bytearray, array.array, memoryview)
# The fields through which a callable calls another, whatever the declaration's code names.
_WRAPPED = {
    MethodType: ("__func__", "__self__"),
    BuiltinMethodType: ("__self__",),
    functools.partial: ("func", "args", "keywords"),
    functools.partialmethod: ("func", "args", "keywords"),
    functools.cached_property: ("func",),  # noqa: TID251
    property: ("fget",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
}

Read = Callable[[], Any]


class Captures:
    """A snapshot of the values that the code in `reads` can reach from `root` and its globals."""

    def __init__(self, root: Any, reads: Reads) -> None:
        search = _Search(reads)
        search.run(root)
        self._reads, self._names = search.places, search.names
        self._values = [read() for read in self._reads]
        self._contents = [(read, read()) for read in search.contents]

    def have_changed(self) -> bool:
        # The usual answer takes no Python step for each value.
        if not all(map(operator.is_, map(operator.call, self._reads), self._values)):
            now = [read() for read in self._reads]
            if not all(map(_is_same, now, self._values)):
                return True
            self._values = now
        return (
            any(not _is_same(read(), held) for read, held in self._contents)
            if self._contents
            else False
        )

    def first_change(self) -> str:
        """Name a value that has changed, for a message."""
        places: list[tuple[Read, Any]] = [*zip(self._reads, self._values, strict=True)]
        places += self._contents
        for read, held in places:
            if not _is_same(read(), held) and (name := self._names.get(read)):
                return f"the captured value {name}"
        return "a captured value"

    def forget_changed(self) -> None:
        """Stop watching what tracing itself changes, such as a count of calls: it never settles."""
        pairs = zip(self._reads, self._values, strict=True)
        kept = [(read, value) for read, value in pairs if _is_same(read(), value)]
        self._reads, self._values = [read for read, _ in kept], [value for _, value in kept]
        contents, self._contents = self._contents, []
        for read, held in contents:
            if _is_same(read(), held):
                self._contents.append((read, held))
            elif read.func is _items:  # its other entries are still watched
                for key, value in _entries_of(container := read.args[0], held):
                    if _is_same(_item(container, key), value):
                        self._reads.append(functools.partial(_item, container, key))
                        self._values.append(value)


class _Search:
    """Finds the places to watch. An attribute counts if any code that ran loads one of its name."""

    def __init__(self, reads: Reads) -> None:
        self.reads = reads
        self.places: list[Read] = []  # each gives the same object until it is assigned another
        # Each gives a new copy of what a container holds.
        self.contents: list[functools.partial[Any]] = []
        codes = [*(code for code, _ in reads.own.values()), *reads.called.values()]
        named = [names_of(code) for code in codes]
        self.reads_any_field = any(names.reads_any_field for names in named)
        self.attributes = set[str]().union(*(names.attributes for names in named))
        self.optional = set[str]().union(*(names.optional for names in named))
        self.used_whole = set[str]().union(*(names.used_whole for names in named))
        self.items = set[tuple[str, Any]]().union(*(names.items for names in named))
        self.names: dict[Read, str | None] = {}  # of what each place or copy is reached by
        self._pending: list[Any] = []
        self._names_of_values: dict[int, str | None] = {}
        # The modules among the arguments, whose tensors are inputs unless reached in another way.
        self._arguments: list[Held] = []
        self._owners: list[Any] = []
        self._inputs: set[int] = set()  # the tables that hold those tensors
        self._seen: dict[int, Any] = {}
        self._watched: set[tuple[int, str]] = set()

    def run(self, root: Any) -> None:
        self._pending.append(root)
        for code, scope in self.reads.own.values():
            names = names_of(code)
            reads_all = not names.variables.isdisjoint(("globals", "eval"))
            self._entries(scope, list(scope) if reads_all else names.variables & scope.keys())
            self._pending += [_imported(name, scope) for name in names.imports]
        self._drain()
        while self._arguments or self._owners:
            self._pending += self._owners
            arguments, self._arguments, self._owners = self._arguments, [], []
            for module in arguments:
                every = list(all_fields(module.fields))
                if not module.is_read_as_numbers:
                    self._inputs.update(id(fields[t]) for fields in every for t in TENSOR_TABLES)
                self._pending += [fields["_modules"] for fields in every]
                self._fields(module.kind, module.fields)
            self._drain()

    def _drain(self) -> None:
        while self._pending:
            value, count = self._pending.pop(), len(self.contents)
            if type(value) not in _ATOMS and id(value) not in self._seen:
                self._seen[id(value)] = value
                self._follow(value)
                for read in self.contents[count:]:
                    self.names.setdefault(read, self._names_of_values.get(id(value)))

    def _follow(self, value: Any) -> None:
        if isinstance(value, Held):
            self._arguments.append(value)
        if id(value) in self._inputs:
            return
        if _is_buffer(value):
            self.contents.append(functools.partial(_elements, value))
            self._pending += (
                list(value.flat) if getattr(value, "dtype", None) == np.dtype(object) else []
            )
            return
        if isinstance(value, contextvars.ContextVar):
            self._place(functools.partial(value.get, _UNBOUND))
        elif isinstance(value, weakref.ref):
            self._place(value)
        elif hasattr(type(value), "cache_info"):  # what it holds is unseen, but not its clearing
            self.contents.append(functools.partial(_is_empty, value))
        if isinstance(value, _CONTAINERS):
            self.contents.append(functools.partial(_items, value))
        if isinstance(value, (*_CONTAINERS, tuple, frozenset)):
            self._pending += _items(value)
        if isinstance(value, FunctionType):
            self._function(value)
        for kind, fields in _WRAPPED.items():
            self._pending += [getattr(value, f) for f in fields] if isinstance(value, kind) else []
        if isinstance(value, ModuleType):
            if not is_library(value.__name__):
                self._entries(vars(value), self._names_in(vars(value)))
        elif isinstance(value, type):
            self._class(value)
        else:
            self._instance(value)

    def _function(self, function: FunctionType) -> None:
        cells = function.__closure__ or ()
        if is_compiler(function.__globals__.get("__name__")):
            self._pending += map(_cell_contents, cells)  # `grad` holds the user's function in one
        elif hasattr(function, "registry"):  # of `functools.singledispatch`
            self._pending.append(function.registry)
        elif self.reads.has_run(function):
            for name, cell in zip(function.__code__.co_freevars, cells, strict=True):
                self._place(functools.partial(_cell_contents, cell), name)
            for name in ("__code__", "__defaults__", "__kwdefaults__"):
                if getattr(function, name):
                    self._place(functools.partial(getattr, function, name))

    def _class(self, kind: type) -> None:
        for base in kind.__mro__:
            if not is_library(base.__module__):
                members = vars(base)
                methods = [name for name, member in members.items() if self._has_run(member)]
                inherited = [name for name in self.attributes if name in dir(base)]
                self._entries(members, [*self._names_in(members), *methods, *inherited], base)

    def _instance(self, value: Any) -> None:
        kind: Any = type(value)
        fields = getattr(value, "__dict__", {})
        if "__wrapped__" in fields:
            is_owned = is_compiler(kind.__module__) and fields.get("_owner") is not None
            (self._owners if is_owned else self._pending).append(fields["__wrapped__"])
        if is_compiler(kind.__module__):
            # An op's gradient is part of its declaration.
            self._entries(fields, fields.keys() & {"_vjp"})
            return
        if isinstance(value, threading.local):  # its `__dict__` is another on each thread
            for name in self._names_in(fields):
                self._place(functools.partial(getattr, value, name, _UNBOUND), name)
        for name in _slots(kind):
            if name in self.attributes or self.reads_any_field:
                self._place(functools.partial(getattr, value, name, _UNBOUND), name)
        self._fields(kind, fields)

    def _fields(self, kind: type, fields: dict[str, Any]) -> None:
        self._pending.append(kind)
        shadowing = (
            [] if is_library(kind.__module__) else [n for n in self.attributes if hasattr(kind, n)]
        )
        self._entries(fields, [*self._names_in(fields), *shadowing])
        if hasattr(kind, "__getattr__"):  # as a torch.nn.Module keeps its parts in dicts
            for table in (field for field in fields.values() if isinstance(field, dict)):
                if id(table) not in self._inputs:
                    self._entries(table, self.attributes & table.keys())

    def _has_run(self, member: Any) -> bool:
        return isinstance(member, FunctionType) and self.reads.has_run(member)

    def _names_in(self, fields: Any) -> list[str]:
        every = (
            [name for name in fields if not name.startswith("__")] if self.reads_any_field else []
        )
        return [*every, *(self.attributes & fields.keys()), *self.optional]

    def _entries(self, table: Any, names: Iterable[str], owner: Any = None) -> None:
        for name in names:
            if (key := (id(table if owner is None else owner), name)) not in self._watched:
                self._watched.add(key)
                self._place(functools.partial(table.get, name, _UNBOUND), name)

    def _place(self, read: Read, name: str | None = None) -> None:
        value = read()
        if isinstance(value, ModuleType) and is_library(value.__name__):
            return
        self.names[read] = name
        self._names_of_values.setdefault(id(value), name)
        is_table = _is_buffer(value) or type(value) in (list, dict)
        if not is_table or name is None or name in self.used_whole or self.reads_any_field:
            self.places.append(read)
            self._pending.append(value)
            return
        # A table may be large, and a model's weights change at every step while their shape stays.
        self.contents.append(functools.partial(_metadata, read))
        self.names[self.contents[-1]] = name
        for key in (key for own, key in self.items if own == name):
            if _is_buffer(value):
                self.contents.append(functools.partial(_elements_at, read, key))
            else:
                self._place(item := functools.partial(_item_of, read, key))
                self.names[item] = f"{name}[{key!r}]"


def fields_of(value: Any) -> dict[str, Any]:
    """Return an object's attributes, in its `__dict__` or its slots."""
    fields, slots = getattr(value, "__dict__", {}), _slots(value.__class__)
    return {name: getattr(value, name, None) for name in slots} | fields if slots else fields


@functools.lru_cache(256)
def _slots(kind: Any) -> Sequence[str]:
    bases = [vars(base) for base in kind.__mro__ if "__slots__" in vars(base)]
    return [n for base in bases for n, slot in base.items() if type(slot) is MemberDescriptorType]


def _imported(name: str, scope: dict[str, Any]) -> tuple[Any, ...]:
    """Return the modules that an `import` in a function may have meant, absolute or relative."""
    package = str(scope.get("__package__") or "").split(".")
    prefixes = [package[:length] for length in range(len(package) + 1)]
    names = [".".join(filter(None, [*prefix, name])) for prefix in prefixes]
    return tuple(map(sys.modules.get, [*names, name.partition(".")[0]]))


def _cell_contents(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return _UNBOUND


def _items(container: Any) -> tuple[Any, ...]:
    return (
        (*container, *container.values()) if isinstance(container, _MAPPINGS) else tuple(container)
    )


def _entries_of(container: Any, items: Sequence[Any]) -> Iterable[tuple[Any, Any]]:
    """Return the keys and values that `container` had when `_items` gave `items`."""
    if isinstance(container, _MAPPINGS):
        return zip(items[: len(items) // 2], items[len(items) // 2 :], strict=True)
    return enumerate(items) if isinstance(container, list) else ()


def _item(container: Any, key: Any) -> Any:
    try:  # `get` adds nothing to a defaultdict
        return container.get(key, _UNBOUND) if isinstance(container, _MAPPINGS) else container[key]
    except (LookupError, TypeError):
        return _UNBOUND


def _item_of(read: Read, key: Any) -> Any:
    return _item(read(), key)


def _elements_at(read: Read, key: Any) -> Any:
    part = _item_of(read, key)
    return part if part is _UNBOUND else _elements(part)


def _is_empty(cached: Any) -> bool:
    return not cached.cache_info().currsize


def _is_buffer(value: Any) -> bool:
    return isinstance(value, _BUFFERS) or is_torch(value)


def _metadata(read: Read) -> tuple[Any, ...]:
    value = read()
    shape = value.shape if hasattr(value, "shape") else [operator.length_hint(value)]
    return type(value), tuple(shape), getattr(value, "dtype", None)


def _elements(value: Any) -> tuple[Any, ...]:
    if is_torch(value):
        # Looking at a tensor's memory would stall a GPU, and a model may hold many.
        if not value.is_cpu or value.numel() > _LARGEST_COMPARED_TENSOR:
            return value.numel(), value.is_inference() or value._version
        return str(value.dtype), repr(value.tolist())
    held = np.asarray(value)
    return held.shape, held.dtype.str, held.tobytes()


def _is_same(a: Any, b: Any) -> bool:
    if a is b:
        return True
    if type(a) is not type(b):
        return False
    if type(a) is tuple:
        return len(a) == len(b) and (all(map(operator.is_, a, b)) or all(map(_is_same, a, b)))
    # `==` would take 0.0 for -0.0.
    return repr(a) == repr(b) if type(a) is float else type(a) in (int, str, bytes) and a == b
