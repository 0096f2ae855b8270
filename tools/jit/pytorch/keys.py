"""The keys by which a graph names a function, and the functions that are derived from one.

A key is `NAME#ID`, which holds in this process only. An exported graph has `NAME#ID#DIGEST#TEXT`,
where the text is the declaration; its ID is empty unless that process can do more than the text.
"""

import hashlib
import uuid
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from opkiln.dsl import serialization
from opkiln.dsl.errors import ArgumentError, ExecutionError, UnsupportedError
from opkiln.dsl.te.trace import Declaration, name_of
from opkiln.tools.jit.specializer import Specializer


@dataclass
class Record:
    """The bridge's state for one `Specializer`."""

    key: str
    single: bool = False  # known once the function has run or been traced
    derived: dict[Sequence[Any], Specializer] = field(default_factory=dict)


_functions: weakref.WeakValueDictionary[str, Specializer] = weakref.WeakValueDictionary()
# A compiled graph may run at any time, and tells nobody when it is dropped.
_lasting: set[Specializer] = set()


def record(function: Specializer) -> Record:
    if function.bridge is None:
        # PyTorch stores compiled graphs on disk, keys and all, so no key may ever be used twice.
        key = f"{name_of(function.fn).replace('#', '_')}#{uuid.uuid4().hex}"
        _functions[key] = function
        function.bridge = Record(key)
    return function.bridge


def derived(function: Specializer, derive: Callable[..., Specializer], *how: Any) -> Specializer:
    """Return `derive(function, *how)`, which lives as long as `function`."""
    known = record(function).derived
    return known.get((derive, how)) or known.setdefault((derive, how), derive(function, *how))


def lasting_key(function: Specializer) -> str:
    _lasting.add(function)
    return record(function).key


def stored_key(function: Specializer, declaration: Declaration) -> str:
    """Return a key that holds `declaration` itself, if that can be stored."""
    own = lasting_key(function)
    try:
        text, is_whole = serialization.dumps(declaration)
    except UnsupportedError:
        return own
    return f"{own.partition('#')[0] + '#' if is_whole else own}#{_digest(text)}#{text}"


def lookup(key: str) -> Specializer:
    if (function := _functions.get(key)) is not None:
        return function
    name, identifier, digest, text = [*key.split("#", 3), "", "", ""][:4]
    if (function := _functions.get(f"{name}#{identifier}")) is not None:
        return function
    if not digest:
        raise ExecutionError(
            f"the operator {key[:200]} is not known to this process; a graph that calls an opkiln "
            "op runs elsewhere only if torch.export made it, and the op has no te.extern and "
            f"takes under {serialization.MAX_BYTES >> 20} MB to store"
        )
    if digest != _digest(text):
        raise ArgumentError(
            f"the stored declaration of {name[:200]!r} is damaged: its digest fails"
        )
    function = Specializer(serialization.loads(text, name), {})
    function.bridge = Record(key)
    _lasting.add(function)
    return _functions.setdefault(key, function)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16]
