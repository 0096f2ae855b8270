"""The instruction set extensions that a kernel may use, and where a CPU reports each.

LLVM is given no others, so a CPU that reports those of a kernel can run it. An exported library
reads the bits itself, as the names that `__builtin_cpu_supports` knows vary with the compiler.
"""

import ctypes
from collections.abc import Collection

_AT_HWCAP, _AT_HWCAP2 = 16, 26

# By CPUID's leaf, subleaf and register (EAX is 0), the bit of each extension by LLVM's name.
_CPUID = {
    (1, 0, 2): {
        "sse3": 0, "ssse3": 9, "fma": 12, "sse4.1": 19, "sse4.2": 20, "movbe": 22, "popcnt": 23,
        "avx": 28, "f16c": 29,
    },
    (7, 0, 1): {
        "bmi": 3, "avx2": 5, "bmi2": 8, "avx512f": 16, "avx512dq": 17, "avx512ifma": 21,
        "avx512cd": 28, "avx512bw": 30, "avx512vl": 31,
    },
    (7, 0, 2): {
        "avx512vbmi": 1, "avx512vbmi2": 6, "gfni": 8, "avx512vnni": 11, "avx512bitalg": 12,
        "avx512vpopcntdq": 14,
    },
    (7, 0, 3): {"amx-bf16": 22, "avx512fp16": 23, "amx-tile": 24, "amx-int8": 25},
    (7, 1, 0): {"avxvnni": 4, "avx512bf16": 5},
    (0x80000001, 0, 2): {"lzcnt": 5, "sse4a": 6, "xop": 11, "fma4": 16},
}  # fmt: skip
# The bits of XCR0 by which the system says that it saves the wider registers.
_SAVED_STATE = {"avx": 0x06, "avx512f": 0xE6, "amx-tile": 0x60000}
# Linux kills a process that uses AMX without having asked: arch_prctl, ARCH_REQ_XCOMP_PERM, and
# the number of the tiles' state.
_AMX_REQUEST = (158, 0x1023, 18)

# By the entry of the auxiliary vector, the bit of each extension by LLVM's name.
_HWCAPS = {
    _AT_HWCAP: {"lse": 8, "fullfp16": 10, "rdm": 12, "dotprod": 20, "sve": 22, "fp16fml": 23},
    _AT_HWCAP2: {"sve2": 1, "i8mm": 13, "bf16": 14},
}

EXTENSIONS = {
    "x86_64": frozenset(name for bits in _CPUID.values() for name in bits),
    "aarch64": frozenset(name for bits in _HWCAPS.values() for name in bits),
}


def c_test(extensions: Collection[str]) -> str:
    """Return a C expression, for export/runtime.h, that is true on a CPU with `extensions`."""
    words = {
        f"opkiln_cpuid({leaf:#x}, {sub}, {r})": bits for (leaf, sub, r), bits in _CPUID.items()
    }
    words |= {f"getauxval({entry})": bits for entry, bits in _HWCAPS.items()}
    masks = [
        (word, sum(1 << bit for name, bit in bits.items() if name in extensions))
        for word, bits in words.items()
    ]
    masks += [("opkiln_saved_state()", m) for name, m in _SAVED_STATE.items() if name in extensions]
    tests = [f"!(~{word} & {mask:#x})" for word, mask in masks if mask]
    if "amx-tile" in extensions:
        tests.append(f"syscall({', '.join(f'{number}L' for number in _AMX_REQUEST)}) == 0")
    return " && ".join(["1", *tests])


def is_amx_granted() -> bool:
    """Ask Linux to let this process, and those that it forks, use AMX."""
    return ctypes.CDLL(None).syscall(*map(ctypes.c_long, _AMX_REQUEST)) == 0


def arm_extensions_here() -> dict[str, bool]:
    """Return which extensions this AArch64 CPU has. LLVM detects only some of them."""
    getauxval = ctypes.CFUNCTYPE(ctypes.c_ulong, ctypes.c_ulong)(("getauxval", ctypes.CDLL(None)))
    return {
        name: bool(getauxval(entry) >> bit & 1)
        for entry, bits in _HWCAPS.items()
        for name, bit in bits.items()
    }
