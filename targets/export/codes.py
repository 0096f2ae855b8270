"""The codes that an exported function returns. Callers may store them, so none ever changes."""

import enum

from opkiln.schedules.interface.program import Interface


class Code(enum.IntEnum):
    NULL_POINTER = 1
    BAD_DIMENSION = 2
    NO_MEMORY = 3
    UNSUPPORTED_MACHINE = 4
    MISALIGNED = 5
    OVERLAP = 6
    DEVICE_FAILURE = 7
    OLD_DRIVER = 8
    WRONG_ARCHITECTURE = 9


# The kernel's own codes start here: one for each requirement, then one for each index check.
FIRST_REQUIREMENT = 100


def first_fault(interface: Interface) -> int:
    return FIRST_REQUIREMENT + len(interface.requirements)


def messages(interface: Interface, needs: str) -> dict[int, str]:
    """Return the meaning of each code. `needs` says what the machine must have."""
    faults = [buffer.message for buffer in interface.buffers if buffer.role == "status"]
    own = [requirement.message for requirement in interface.requirements]
    own += [message.replace("{index}", "(value not reported)") for message in faults]
    return {
        0: "success",
        Code.NULL_POINTER: "the pointer to an array that has elements is null",
        Code.BAD_DIMENSION: "a dimension is negative, or makes an array too small or too large",
        Code.NO_MEMORY: "the workspace could not be allocated",
        Code.UNSUPPORTED_MACHINE: f"this machine lacks instructions that are needed: {needs}",
        Code.MISALIGNED: "a pointer is not aligned to the size of its elements",
        Code.OVERLAP: "an output overlaps an input or another output",
        **dict(enumerate(own, FIRST_REQUIREMENT)),
    }
