"""Load code into this process with TVM's JIT, which needs no C compiler."""

import ctypes
import re
from collections.abc import Iterable, Sequence

from opkiln.dsl.errors import UnsupportedError
from opkiln.dsl.process import fork_safe_lock
from opkiln.targets.cpu import codegen
from opkiln.targets.cpu.processor import this_processor

# The JIT shows only functions with TVM's calling convention. This one returns the table's address.
_ENTRY = """
@opkiln.table = private constant {table}
define i32 @__tvm_ffi_table(ptr %self, ptr %arguments, i32 %count, ptr %result) nounwind {{
  store {{ i32, i32, ptr }} {{ i32 1, i32 0, ptr @opkiln.table }}, ptr %result  ; 1 is kTVMFFIInt
  ret i32 0
}}
"""
_CALLED = re.compile(r"\tbl?\t([A-Za-z_]\w*)$|[\t *](\w+)@(?:PLT|GOTPCREL)", re.MULTILINE)
_PROCESS = ctypes.CDLL(None)
_IN_LLVM = fork_safe_lock()


class Code:
    """Machine code that stays mapped for as long as this object lives."""

    def __init__(self, ir: str, functions: Sequence[str]) -> None:
        entry = _ENTRY.format(table=codegen.function_table(functions))
        with _IN_LLVM:
            self._module = codegen.parse(ir + entry, this_processor())
            table = (ctypes.c_void_p * len(functions)).from_address(self._module["table"]())
        self.addresses: dict[str, int] = dict(zip(functions, table, strict=True))


def load_assembly(assembly: str, functions: Sequence[str]) -> Code:
    """Load `assembly` into this process. Assembling is quick, so this takes milliseconds."""
    called = {arm or x86 for arm, x86 in _CALLED.findall(assembly)}
    check_calls(name for name in called if f"\n{name}:" not in assembly)
    return Code(codegen.wrap_assembly(assembly, functions), functions)


def check_calls(names: Iterable[str]) -> None:
    """Refuse a call to a function that does not exist, on which the JIT would crash."""
    for name in names:
        if not hasattr(_PROCESS, name):
            raise UnsupportedError(
                f"the kernel calls the C function {name}, which no loaded library defines"
            )
