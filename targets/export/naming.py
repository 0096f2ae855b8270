"""The names in an exported library. None reaches C source or a command line unchecked."""

import ctypes
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from opkiln.dsl.errors import ArgumentError, ArgumentTypeError
from opkiln.targets.interface.target import Compiled

# The keywords of C and C++, and lower-case words that compilers or standard headers define.
_RESERVED = frozenset(
    """alignas alignof and and_eq asm assert auto bitand bitor bool break case catch char class
    co_await co_return co_yield compl complex concept const const_cast consteval constexpr
    constinit continue decltype default delete do double dynamic_cast else enum errno explicit
    export extern false float for friend goto if imaginary inline int linux long main mutable
    namespace new noexcept not not_eq nullptr offsetof operator or or_eq private protected public
    register reinterpret_cast requires restrict return short signed sizeof static static_assert
    static_cast std stderr stdin stdout struct switch template this thread_local throw true try
    typedef typeid typename typeof typeof_unqual union unix unsigned using virtual void volatile
    wchar_t while xor xor_eq""".split()  # noqa: SIM905
)
# Lower-case macros that would break a parameter's name. Most stand for members of structs.
_MACRO = re.compile(
    r"(sa|si|sigev|s6|ifa|ifc|ifr)_\w+|st_[acm]time|h_(addr|errno)|d_fileno|sched_priority"
    r"|math_errhandling|noreturn|i386"
)
_SUFFIXES = (".so", ".a", ".o")
_IDENTIFIER = re.compile(r"[A-Za-z][A-Za-z0-9_]*")


def library_path(path: Any) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise ArgumentTypeError(f"path is {path!r}; it must be a path such as 'libNAME.so'")
    file = Path(path)
    if not file.name.startswith("lib") or file.suffix not in _SUFFIXES or "\0" in str(file):
        raise ArgumentError(f"path is {str(file)!r}; the file must be named libNAME.so, .a or .o")
    return file


def functions_of(name: str) -> tuple[str, str]:
    """Return the C functions that a kernel of this name has."""
    return name, f"{name}_error"


def setter_of(name: str) -> str:
    """Return the C function that sets the thread count of the library of this name."""
    return f"{name}_set_threads"


def named_kernels(
    library: Path, main: Compiled, others: Mapping[str, Compiled]
) -> list[tuple[str, Compiled]]:
    """Return the kernels of a library, each with the name of its C function."""
    kernels = [(library.stem.removeprefix("lib"), main), *others.items()]
    taken = {setter_of(kernels[0][0])}
    for name, _ in kernels:
        for function in (functions := functions_of(name)):
            _check_function_name(function)
        if clash := taken.intersection(functions):
            raise ArgumentError(f"two functions of the library would be named {min(clash)}")
        taken.update(functions)
    return kernels


def parameter_names(wanted: Iterable[str]) -> list[str]:
    """Return distinct C identifiers that resemble the names wanted."""
    names: list[str] = []
    for text in wanted:
        # Lower case keeps clear of macros.
        stem = re.sub(r"[^a-z0-9]+", "_", text.lower()).strip("_")
        if not _is_free(stem) or _MACRO.fullmatch(stem):
            stem = f"arg_{stem}".rstrip("_").removesuffix("_t")
        name, count = stem, 1
        while name in names:
            name, count = f"{stem}_{count}", count + 1
        names.append(name)
    return names


def _is_free(name: str) -> bool:
    return (
        _IDENTIFIER.fullmatch(name) is not None
        and name not in _RESERVED
        and not name.endswith("_t")
        and not name.lower().startswith("opkiln_")
    )


def _check_function_name(name: Any) -> None:
    if not isinstance(name, str) or not _is_free(name):
        raise ArgumentError(
            f"{name!r} cannot name a C function; a name is a letter, then letters, digits and "
            "underscores, is no keyword of C or C++, and neither starts with opkiln_ nor ends in _t"
        )
    if hasattr(ctypes.CDLL("libm.so.6"), name):  # the search goes on into the C library
        raise ArgumentError(f"{name!r} cannot name a C function: the C library has one so named")
