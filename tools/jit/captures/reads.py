"""Record which Python code runs while a declaration is traced, and the names that it reads."""

import contextlib
import dis
import functools
import itertools
import re
import sys
import sysconfig
from collections.abc import Sequence
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any

from opkiln.dsl.process import reporting_calls

_COMPILER = ("opkiln", "tvm", "tvm_ffi")
# Their own variables stay as they are. Not `os`, which holds the environment.
_LIBRARIES = sys.stdlib_module_names - {"os"} | {"numpy", "torch", "ml_dtypes"}
_LIBRARY_FILES = ("<frozen", sysconfig.get_path("stdlib"))
_FORMATTED_FIELD = re.compile(r"\.(\w+)(?=[\w.]*[}:!])")
_METADATA = ("shape", "ndim", "dtype")
_READS_ANY_FIELD = {"getattr", "hasattr", "vars", "__dict__", "attrgetter", "model_dump"}
_READS_ANY_FIELD |= {"globals", "eval"}


@dataclass
class Names:
    """The names that a piece of code loads."""

    variables: set[str] = field(default_factory=set)  # globals
    attributes: set[str] = field(default_factory=set)
    # Attributes that it asks for by a string, and that may be missing.
    optional: set[str] = field(default_factory=set)
    # Variables and attributes of which it uses more than a length, a shape, a dtype or `items`.
    used_whole: set[str] = field(default_factory=set)
    items: set[tuple[str, Any]] = field(default_factory=set)  # each a name and a constant key
    imports: set[str] = field(default_factory=set)
    reads_any_field: bool = False


@dataclass
class Reads:
    """The user's code that has run, each with its globals, and the library code that it called."""

    own: dict[tuple[int, int], tuple[CodeType, dict[str, Any]]] = field(default_factory=dict)
    called: dict[int, CodeType] = field(default_factory=dict)

    def has_run(self, function: Any) -> bool:
        return (id(function.__code__), id(function.__globals__)) in self.own

    @property
    def asks_if_sizes_are_fixed(self) -> bool:
        """Whether the code may tell a fixed size from a run-time one by its type, with no guard."""
        named = [names_of(code) for code, _ in self.own.values()]
        used = set[str]().union(*(names.variables | names.attributes for names in named))
        has_value = any("value" in names.optional for names in named)
        return has_value or "IntImm" in used or {"get_const_tuple", "isinstance"} <= used

    def recording(self) -> contextlib.AbstractContextManager[None]:
        return reporting_calls(self._note)

    def _note(self, frame: FrameType, event: str, argument: Any) -> None:
        if event != "call" or is_compiler(module := frame.f_globals.get("__name__")):
            return
        code = frame.f_code
        if is_library(module):
            caller = frame.f_back
            is_called = caller and (id(caller.f_code) in self.called or _key(caller) in self.own)
            # A module of PyTorch's own may be the whole declaration.
            is_called = is_called or str(module).startswith("torch.nn.modules.")
            if is_called and "importlib" not in str(module):
                self.called[id(code)] = code
        elif _key(frame) not in self.own and not self._is_importing(frame):
            self.own[_key(frame)] = code, frame.f_globals

    def _is_importing(self, frame: FrameType | None) -> bool:
        """Return whether the declaration is importing a module, whose code will never run again."""
        while frame and frame.f_globals.get("__name__") != "opkiln.dsl.te.trace":
            if frame.f_code.co_name == "<module>":
                return True
            frame = frame.f_back
        return False


def _key(frame: FrameType) -> tuple[int, int]:
    return id(frame.f_code), id(frame.f_globals)


@functools.lru_cache(4096)
def is_compiler(module: str | None) -> bool:
    return str(module).partition(".")[0] in _COMPILER


@functools.lru_cache(4096)
def is_library(module: str | None) -> bool:
    package = str(module).partition(".")[0]
    if package not in sys.stdlib_module_names or package not in _LIBRARIES:
        return package in _LIBRARIES or package in _COMPILER
    # The user's module may have the name of a standard one.
    return (getattr(sys.modules.get(package), "__file__", None) or "<frozen").startswith(
        _LIBRARY_FILES
    )


@functools.lru_cache(4096)
def names_of(code: CodeType) -> Names:
    instructions, names = list(dis.get_instructions(code)), Names()
    for position, (instruction, following) in enumerate(itertools.pairwise(instructions)):
        operation, name = instruction.opname, instruction.argval
        if operation in ("LOAD_GLOBAL", "LOAD_NAME"):
            names.variables.add(name)
        elif operation in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM"):
            names.attributes.add(name)
        elif operation == "IMPORT_NAME":
            names.imports.add(name)
        elif operation != "LOAD_DEREF":
            if isinstance(name, str):  # as in "{0.scale}".format(config)
                for kind in (names.attributes, names.used_whole):
                    kind.update(_FORMATTED_FIELD.findall(name))
            names.reads_any_field |= operation == "MATCH_CLASS"
            continue
        is_length = instructions[position - 1].argval == "len" and "CALL" in following.opname
        if (
            following.opname == "LOAD_CONST"
            and instructions[position + 2].opname == "BINARY_SUBSCR"
        ):
            names.items.add((name, following.argval))
        elif not is_length and (
            following.opname != "LOAD_ATTR" or following.argval not in _METADATA
        ):
            names.used_whole.add(name)
        if name in ("getattr", "hasattr") and (asked := _literal(instructions[position + 1 :])):
            for kind in (names.optional, names.attributes, names.used_whole):
                kind.add(asked)
        elif name in _READS_ANY_FIELD:
            # A `__getattr__` is followed by the names that it is asked for.
            names.reads_any_field |= code.co_name != "__getattr__"
    return names


def _literal(instructions: Sequence[dis.Instruction]) -> str | None:
    """Return the second argument of the call that begins here, if it is plainly a string."""
    arguments = list(itertools.takewhile(lambda i: "CALL" not in i.opname, instructions))
    loads = [i for i in arguments if i.opname != "LOAD_ATTR"]
    if len(loads) < 2 or not all(i.opname.startswith("LOAD_") for i in loads):
        return None
    is_string = loads[1].opname == "LOAD_CONST" and isinstance(loads[1].argval, str)
    following = instructions[instructions.index(loads[1]) + 1].opname  # as in "name".upper()
    return loads[1].argval if is_string and following not in ("LOAD_ATTR", "LOAD_METHOD") else None
