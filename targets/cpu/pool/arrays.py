"""A whole call on NumPy arrays: checking them, allocating the outputs and running the plan.

Python would take longer over that than a small kernel does. As with `native.py`, `translator.py`
turns these functions into machine code. They are entered with the GIL.
"""

from opkiln.schedules.interface.program import ALIGNMENT
from opkiln.targets.cpu.pool.translator import C_INT, C, Word, atomic_swap, record, stack
from opkiln.targets.memory import DENSE

# `forms` has the count of inputs, and then each one's type, dtype, rank and extents.
# `table` has a pair for each pointer of the plan's table: its origin, and an offset from that. The
# origins are the null pointer, the inputs, the outputs and the arena.
# A small arena is kept, and belongs to the caller that sets `is_busy`. Each call makes a large one.
Call = record("plan run forms table table_length kept_arena is_busy makes_arena")
# NumPy's ABI fixes these. They follow the object's header, which ends with its type.
Array = record("kind data rank shape strides owner dtype flags")
HEADER = object.__basicsize__ - 8


def call_on_arrays(state: Word, arrays: Word) -> Word:
    """Return a tuple of new arrays, the outputs and then any arena, or () if it cannot run.

    `state` is a tuple that begins with the address of a `Call`, and a tuple of allocators.
    """
    call = C.PyLong_AsVoidPtr(C.PyTuple_GetItem(state, 0))
    allocators = C.PyTuple_GetItem(state, 1)
    count = C.PyTuple_Size(arrays)
    if count != call.forms[0]:
        return C.PyTuple_New(0)
    made = C.PyTuple_Size(allocators)
    origins = stack(2 + count + made)
    origins[0] = 0
    form = call.forms + 8
    for i in range(count):
        array = C.PyTuple_GetItem(arrays, i) + HEADER
        if not has_form(array, form):
            return C.PyTuple_New(0)
        origins[1 + i] = array.data
        form += 8 * (3 + form[2])
    results = C.PyTuple_New(made)
    if not results:
        return 0
    for i in range(made):
        array = C.PyObject_CallNoArgs(C.PyTuple_GetItem(allocators, i))
        if not array:
            C.Py_DecRef(results)
            return 0
        C.PyTuple_SetItem(results, i, array)
        origins[1 + count + i] = (array + HEADER).data
    arena = call.kept_arena
    if arena and atomic_swap(call.is_busy, 1):
        C.Py_DecRef(results)
        return C.PyTuple_New(0)
    if call.makes_arena:
        made -= 1  # the last array is no output
        arena = origins[1 + count + made]
    origins[1 + count + made] = arena = (arena + ALIGNMENT - 1) & -ALIGNMENT
    table = stack(call.table_length)
    for i in range(call.table_length):
        table[i] = origins[call.table[2 * i]] + call.table[2 * i + 1]
    thread = C.PyEval_SaveThread()
    call.run(call.plan, table, arena, 0)
    C.PyEval_RestoreThread(thread)
    call.is_busy = 0
    return results


def has_form(array: Word, form: Word) -> Word:
    if array.kind != form[0]:
        return 0
    if array.dtype != form[1] or array.rank & C_INT != form[2]:
        return 0
    if array.flags & DENSE != DENSE:
        return 0
    for axis in range(form[2]):
        if array.shape[axis] != form[3 + axis]:
            return 0
    return 1
