"""Small programs written by hand, so that targets are tested apart from the rules."""

from tvm.script import tirx as T

from opkiln.schedules.interface.program import (
    Buffer,
    Interface,
    Program,
    Requirement,
    Step,
    emitting,
)
from opkiln.targets.interface.target import Compiled
from opkiln.targets.registry import resolve
from opkiln.tools.runtime.kernel import kernel_of

LONG = 2**40  # an extent for buffers whose true size is a run-time matter
HEAVY = 10**9  # cycles that are worth every thread


def pointer(buffers, position):
    return T.reinterpret("handle", buffers[position])


@T.prim_func
def pack(b: T.handle, d: T.handle, scratch: T.handle, begin: T.int64, end: T.int64):
    T.func_attr({"global_symbol": "pack"})
    buffers = T.decl_buffer((8,), "uint64", data=b)
    table = T.decl_buffer((LONG,), "float32", data=pointer(buffers, 1))
    packed = T.decl_buffer((LONG,), "float32", data=pointer(buffers, 3))
    for i in range(begin, end):
        packed[i] = table[i] * T.float32(2)


@T.prim_func
def check(b: T.handle, d: T.handle, scratch: T.handle, begin: T.int64, end: T.int64):
    T.func_attr({"global_symbol": "check"})
    buffers = T.decl_buffer((8,), "uint64", data=b)
    sizes = T.decl_buffer((8,), "int64", data=d)
    indices = T.decl_buffer((LONG,), "int64", data=pointer(buffers, 0))
    status = T.decl_buffer((LONG,), "int64", data=pointer(buffers, 5))
    for i in range(sizes[0]):
        if indices[i] < 0 or indices[i] >= 16:
            status[0] = indices[i]


@T.prim_func
def gather(b: T.handle, d: T.handle, scratch: T.handle, begin: T.int64, end: T.int64):
    T.func_attr({"global_symbol": "gather"})
    buffers = T.decl_buffer((8,), "uint64", data=b)
    indices = T.decl_buffer((LONG,), "int64", data=pointer(buffers, 0))
    packed = T.decl_buffer((LONG,), "float32", data=pointer(buffers, 3))
    found = T.decl_buffer((LONG,), "float32", data=pointer(buffers, 4))
    for i in range(begin, end):
        found[i] = packed[indices[i]]


@T.prim_func
def reverse(b: T.handle, d: T.handle, scratch: T.handle, begin: T.int64, end: T.int64):
    T.func_attr({"global_symbol": "reverse"})
    buffers = T.decl_buffer((8,), "uint64", data=b)
    sizes = T.decl_buffer((8,), "int64", data=d)
    found = T.decl_buffer((LONG,), "float32", data=pointer(buffers, 4))
    out = T.decl_buffer((LONG,), "float32", data=pointer(buffers, 2))
    for i in range(begin, end):
        out[i] = found[sizes[0] - 1 - i]


@T.prim_func
def witness(b: T.handle, d: T.handle, scratch: T.handle, begin: T.int64, end: T.int64):
    T.func_attr({"global_symbol": "witness"})
    buffers = T.decl_buffer((8,), "uint64", data=b)
    pauses = T.decl_buffer((LONG,), "int32", data=pointer(buffers, 0))
    seen = T.decl_buffer((LONG,), "uint64", data=pointer(buffers, 1))
    for i in range(begin, end):
        if pauses[i] > 0:
            T.evaluate(T.call_extern("int32", "usleep", pauses[i]))
        seen[3 * i] = seen[3 * i] + T.uint64(1)
        seen[3 * i + 1] = T.call_extern("uint64", "pthread_self")
        seen[3 * i + 2] = T.reinterpret("uint64", scratch)


@T.prim_func
def double(b: T.handle, d: T.handle, scratch: T.handle, begin: T.int64, end: T.int64):
    T.func_attr({"global_symbol": "double"})
    buffers = T.decl_buffer((8,), "uint64", data=b)
    x = T.decl_buffer((LONG,), "float32", data=pointer(buffers, 0))
    y = T.decl_buffer((LONG,), "float32", data=pointer(buffers, 1))
    for i in range(begin, end):
        y[T.ramp(i * 16, 1, 16)] = x[T.ramp(i * 16, 1, 16)] * T.float32(2)


def program(functions, buffers, steps, *, setup=(), requirements=(), workspace=0, unused=()):
    emit = emitting({str(function.attrs["global_symbol"]): function for function in functions})
    used = tuple(i for i in range(len(buffers)) if i not in unused)
    interface = Interface(("n",), buffers, requirements, setup, steps, workspace, used)
    return Program(emit, interface, "{}", "by hand", {}, reproducible=True)


def lookup_program(name="indices"):
    """out = 2 * table[indices][::-1], with a packed constant, a workspace and an index check."""
    buffers = (
        Buffer(name, "input", "int64", ("n",)),
        Buffer("table", "input", "float32", (16,)),
        Buffer("out", "output", "float32", ("n",)),
        Buffer("packed", "packed", "float32", (16,)),
        Buffer("found", "workspace", "float32", ("n",)),
        Buffer("status", "status", "int64", (), message=f"{name} holds {{index}}"),
    )
    return program(
        [pack, check, gather, reverse],
        buffers,
        (Step("check", 1, "n", 0), Step("gather", "n", HEAVY, 0), Step("reverse", "n", HEAVY, 0)),
        setup=(Step("pack", 16, 16, 0),),
        requirements=(Requirement((">=", "n", 2), "there must be two indices or more"),),
        workspace=("*", ("//", ("+", "n", 15), 16), 64),
        unused=(1,),
    )


def witness_program(cycles=HEAVY):
    """Each task sleeps as its input says, counts itself, and notes its thread and scratch."""
    buffers = (
        Buffer("pauses", "input", "int32", ("n",)),
        Buffer("seen", "output", "uint64", ("n", 3)),
    )
    return program([witness], buffers, (Step("witness", "n", cycles, 128),))


def double_program():
    buffers = (
        Buffer("x", "input", "float32", ("n", 16)),
        Buffer("y", "output", "float32", ("n", 16)),
    )
    return program([double], buffers, (Step("double", "n", ("*", "n", 4), 0),))


def kernel(program, constants=None, **options):
    target = resolve({"kind": "llvm", **options})
    compiled = Compiled(target.compile(program), constants or {}, True, lambda: program)
    return kernel_of(target, compiled)
