"""The table of matrix instructions, which the contraction rule of each target reads.

Each adds `left[rows, depth] @ right[depth, columns]` to `total[rows, columns]`. Integer totals wrap
around, and none saturates on the operands that its row allows.
"""

from collections.abc import Set
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Instruction:
    name: str  # the opcode
    left: str
    right: str
    total: str
    rows: int  # 1 for an instruction on vectors, whose left operand is broadcast
    columns: int
    depth: int
    packed: int  # steps of the sum that lie side by side in each column of the right operand
    features: tuple[str, ...]  # all are needed
    intrinsic: str | None  # None for a stand-in, which computes the same with plain instructions
    cycles: float = 0.5  # from one to the next, on a core that has it; a rough figure
    adds: bool = True  # else it takes no total, and an addition follows it
    # If its sums are of 16 bits: the intrinsic that adds them in pairs, to give totals.
    widening: str | None = None
    right_bound: int | None = None  # the greatest magnitude, if less than the type allows

    @property
    def is_on_vectors(self) -> bool:
        return self.rows == 1

    @property
    def label(self) -> str:
        return self.name if self.intrinsic else f"{self.name}, by a stand-in"


def _dot(name: str, left: str, right: str, lanes: int, feature: str, intrinsic: str) -> Instruction:
    """Return the row of an instruction that sums, in each lane, the products of two words."""
    steps, total = 4 if "8" in left else 2, "int32" if "int" in left else "float32"
    return Instruction(name, left, right, total, 1, lanes, steps, steps, (feature,), intrinsic)


def _pmaddwd(lanes: int, feature: str, intrinsic: str) -> Instruction:
    row = _dot("vpmaddwd", "int16", "int16", lanes, feature, intrinsic)
    return replace(row, cycles=0.6, adds=False)


def _pmaddubsw(paired: Instruction) -> Instruction:
    """Return the row of `vpmaddubsw`, whose sum of two products fits 16 bits as 2 * 255 * 64."""
    intrinsic = f"{_X86}.pmaddubs.w.512" if paired.columns == 16 else "llvm.x86.avx2.pmadd.ub.sw"
    row = _dot("vpmaddubsw", "uint8", "int8", paired.columns, paired.features[0], intrinsic)
    return replace(row, cycles=0.9, adds=False, widening=paired.intrinsic, right_bound=64)


def _amx(name: str, left: str, right: str, feature: str) -> Instruction:
    steps, total = (4, "int32") if "int" in left else (2, "float32")
    needs, intrinsic = ("amx-tile", feature), f"llvm.x86.{name}"
    return Instruction(name, left, right, total, 16, 16, 16 * steps, steps, needs, intrinsic, 16)


def _mmla(name: str, left: str, right: str) -> Instruction:
    intrinsic = f"llvm.aarch64.neon.{name}.v4i32.v16i8"
    return Instruction(name, left, right, "int32", 2, 2, 8, 8, ("i8mm",), intrinsic)


def _mma(left: str, right: str, total: str, depth: int, types: str) -> Instruction:
    opcode = f"mma.sync.aligned.m16n8k{depth}.row.col.{types}"
    return Instruction(opcode, left, right, total, 16, 8, depth, depth // 8, ("sm_80",), opcode)


_BF16, _X86, _ARM = "bfloat16", "llvm.x86.avx512", "llvm.aarch64.neon"
_PMADDWD = (
    _pmaddwd(16, "avx512bw", f"{_X86}.pmaddw.d.512"),
    _pmaddwd(8, "avx2", "llvm.x86.avx2.pmadd.wd"),
)

CPU = (
    _amx("tdpbf16ps", _BF16, _BF16, "amx-bf16"),
    _amx("tdpbssd", "int8", "int8", "amx-int8"),
    _amx("tdpbsud", "int8", "uint8", "amx-int8"),
    _amx("tdpbusd", "uint8", "int8", "amx-int8"),
    _amx("tdpbuud", "uint8", "uint8", "amx-int8"),
    _dot("vdpbf16ps", _BF16, _BF16, 16, "avx512bf16", f"{_X86}bf16.dpbf16ps.512"),
    _dot("vpdpbusd", "uint8", "int8", 16, "avx512vnni", f"{_X86}.vpdpbusd.512"),
    _dot("vpdpwssd", "int16", "int16", 16, "avx512vnni", f"{_X86}.vpdpwssd.512"),
    _dot("vpdpbusd", "uint8", "int8", 8, "avxvnni", f"{_X86}.vpdpbusd.256"),
    _dot("vpdpwssd", "int16", "int16", 8, "avxvnni", f"{_X86}.vpdpwssd.256"),
    *_PMADDWD,
    *map(_pmaddubsw, _PMADDWD),
    _mmla("smmla", "int8", "int8"),
    _mmla("usmmla", "uint8", "int8"),
    _mmla("ummla", "uint8", "uint8"),
    _dot("sdot", "int8", "int8", 4, "dotprod", f"{_ARM}.sdot.v4i32.v16i8"),
    _dot("udot", "uint8", "uint8", 4, "dotprod", f"{_ARM}.udot.v4i32.v16i8"),
    _dot("bfdot", _BF16, _BF16, 4, "bf16", f"{_ARM}.bfdot.v4f32.v8bf16"),
)

# Each is carried out by a warp. "tf32" is float32 with 10 bits of fraction.
GPU = (
    _mma("float16", "float16", "float32", 16, "f32.f16.f16.f32"),
    _mma(_BF16, _BF16, "float32", 16, "f32.bf16.bf16.f32"),
    _mma("int8", "int8", "int32", 32, "s32.s8.s8.s32"),
    _mma("uint8", "uint8", "int32", 32, "s32.u8.u8.s32"),
    _mma("uint8", "int8", "int32", 32, "s32.u8.s8.s32"),
    _mma("int8", "uint8", "int32", 32, "s32.s8.u8.s32"),
    _mma("tf32", "tf32", "float32", 8, "f32.tf32.tf32.f32"),
)


def available(features: Set[str], lanes: int) -> tuple[Instruction, ...]:
    """Return the instructions of a CPU that has `features`, and vectors of so many totals."""
    rows = [row for row in CPU if features >= set(row.features)]
    if "amx-bf16" in features:  # such a core is no faster with vdpbf16ps than in float32
        rows = [row for row in rows if row.name != "vdpbf16ps"]
    return tuple(row for row in rows if not row.is_on_vectors or row.columns == lanes)


def stand_ins(names: Set[str], lanes: int) -> tuple[Instruction, ...]:
    """Return a stand-in for each of the CPU instructions `names`."""
    rows = {row.name: replace(row, intrinsic=None) for row in CPU if row.name in names}
    return tuple(replace(row, columns=lanes) if row.is_on_vectors else row for row in rows.values())
