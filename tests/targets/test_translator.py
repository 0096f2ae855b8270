"""Translated functions compute what Python computes from the same text."""

import ctypes
import sys

import pytest

from opkiln.targets.cpu.jit import Code
from opkiln.targets.cpu.pool.translator import (
    C,
    Static,
    atomic_add,
    atomic_swap_if,
    record,
    stack,
    translate,
)
from opkiln.targets.cpu.processor import this_processor

Pair = record("low high")
LIMIT = 40
counter = Static(1)


def collatz(n):
    steps = 0
    while n != 1 and not steps >= LIMIT:
        if n & 1 == 0:  # noqa: SIM108
            n = n >> 1
        else:
            n = 3 * n + 1
        steps += 1
    return steps


def arithmetic(n):
    total = other = -5
    for i in range(n):
        if i % 3 == 0 or i < 2:
            total += max(min(collatz(i + 1), 9), 2) - i // 2
    return total * other


def memory(n):
    pair = stack(2)
    pair[1] = C.labs(-n)
    pair.low = atomic_add(counter[0], pair.high)
    atomic_swap_if(pair.high, n + 1, 0)  # which it does not hold
    return 100 * atomic_swap_if(pair.high, n, 7) + 10 * pair.low + pair.high


def unsupported(n):
    return [n]


def machine_code(name):
    ir = translate(sys.modules[__name__], [name], this_processor().machine.architecture)
    code = Code(ir, [f"opkiln_{name}"])
    signature = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)
    return lambda n: signature(code.addresses[f"opkiln_{name}"])(n)


def test_arithmetic_and_control_flow():
    assert list(map(machine_code("arithmetic"), range(40))) == list(map(arithmetic, range(40)))


def test_records_statics_atomics_and_c_calls():
    assert list(map(machine_code("memory"), (3, 5, 1))) == [307, 537, 187]


def test_other_syntax_is_refused():
    with pytest.raises(SyntaxError, match=r"cannot translate \[n\]"):
        machine_code("unsupported")
