"""The device functions that go before a module's kernels: from the headers, and from the table."""

import functools
from importlib import resources

from opkiln.schedules.interface.grid import first_level, mma_struct, wgmma_struct
from opkiln.schedules.interface.instructions import GPU, Instruction

_HEADERS = ("instructions.h", "tiles.h", "pieces.h", "warpgroups.h")


def prelude_for(kernels: str) -> str:
    """Return the device functions that `kernels` call, and those that they do in turn."""
    common, *sections = _sections()
    needed = ""
    for section in reversed(sections):
        names, _, text = section.partition("\n")
        if any(name in kernels or name in needed for name in names.split()):
            needed = text + needed
    return f"{common}{needed}\n"


@functools.cache
def _sections() -> list[str]:
    """Return what all kernels need, and then each section, under a line of the names in it."""
    folder = resources.files(__package__)
    sections = folder.joinpath("prelude.h").read_text().split("//---")
    for header in _HEADERS:
        sections += folder.joinpath(header).read_text().split("//---")[1:]
    sections += map(_mma_section, GPU)
    rows = [row for row in GPU if row.left != "tf32"]
    return sections + [_wgmma_section(row, n) for row in rows for n in range(16, 257, 16)]


def _total_of(row: Instruction) -> tuple[str, str]:
    """Return the C++ type of a total, and its constraint in inline assembly."""
    return ("float", '"+f"') if row.total == "float32" else ("int", '"+r"')


def _mma_section(row: Instruction) -> str:
    name, total = mma_struct(row), ", ".join(_total_of(row))
    # The text may be compiled again, for an older GPU than it was planned for.
    level = first_level(row)
    return (
        f"{name}\n#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < {10 * level}\n"
        f'#error "tensor cores take {row.left} only from sm_{level}; build for this GPU\'s arch"\n'
        f'#endif\nOPKILN_MMA({name}, "{row.intrinsic}", {total})\n'
    )


def _wgmma_section(row: Instruction, columns: int) -> str:
    """Return a struct whose `add` takes the left operand from shared memory, or from registers."""
    name, (total, held), count = wgmma_struct(row, columns), _total_of(row), columns // 2
    types = ".".join(row.name.split(".")[-4:-1])
    opcode = f"wgmma.mma_async.sync.aligned.m64n{columns}k{row.depth}.{types}"
    totals = ", ".join(f"%{i}" for i in range(count))
    outputs = ", ".join(f"{held}(c[{i}])" for i in range(count))
    b, adds, turns_b, *a = (f"%{count + i}" for i in range(7))

    def add(parameter: str, left: str, inputs: str, turns: str) -> str:
        # Only floating-point operands have signs, and may lie across their terms.
        flags = f", 1, 1, {turns}" if total == "float" else ""
        return (
            "  template <int TurnsA, int TurnsB>\n"
            f"  OPKILN_INLINE void add({total} *c, {parameter}, uint64_t b, bool adds) {{\n"
            "#if defined(OPKILN_EMULATED)\n"
            f'    opkiln_emulate_wgmma("{opcode}", c, a, b, adds, TurnsA, TurnsB);\n'
            "#elif OPKILN_HAS_WGMMA\n"
            f'    asm volatile("{{ .reg .pred p; setp.ne.b32 p, {adds}, 0; {opcode} "\n'
            f'      "{{{totals}}}, {left}, {b}, p{flags}; }}"\n'
            f'      : {outputs}\n      : "l"(b), "r"((int)adds), "n"(TurnsB), {inputs});\n'
            "#endif\n  }\n"
        )

    registers = ", ".join(f'"r"(a[{i}])' for i in range(4))
    return (
        f"{name},\nstruct {name} {{\n  typedef {mma_struct(row)} Warp;\n"
        + add("uint64_t a", a[0], '"l"(a), "n"(TurnsA)', f"{a[1]}, {turns_b}")
        + add("const uint *a", f"{{{', '.join(a)}}}", registers, turns_b)
        + "};\n"
    )
