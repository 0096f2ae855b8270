"""A declaration with `te.extern` stages: the rules' kernels, with each extern run between them."""

from tvm import te

from opkiln.dsl.errors import ExecutionError
from opkiln.dsl.process import BUILDING
from opkiln.dsl.te.reader import Extern
from opkiln.targets.cpu.packed import cause_of
from opkiln.targets.cpu.processor import Processor
from opkiln.tools.compile.request import Request
from opkiln.tools.runtime.kernel import Kernel
from opkiln.tools.via_tvm.parts import (
    Part,
    kernel_in_parts,
    part_by_rules,
    part_by_tvm,
    processor_of,
)


def kernel_with_externs(request: Request, config: str | None) -> Kernel:
    feature = f"the te.extern stage {request.externs[0].name}"
    processor = processor_of(request, feature, config)
    with BUILDING:
        parts = [
            _part(piece, processor) if isinstance(piece, Extern) else part_by_rules(request, piece)
            for piece in request.pieces
        ]
    return kernel_in_parts(request, request.graph, parts, feature)


def _part(extern: Extern, processor: Processor) -> Part:
    """Compile an extern alone: it declares no reads, so TVM could misplace a producer."""
    given = extern.operation
    inputs = [te.placeholder(tensor.shape, tensor.dtype, tensor.op.name) for tensor in given.inputs]
    buffers = given.input_placeholders, given.output_placeholders
    alone = te._ffi_api.ExternOp(given.name, given.tag, None, inputs, *buffers, given.body)
    outputs = map(alone.output, range(alone.num_outputs))
    try:
        function = te.create_prim_func([*extern.variables.values(), *inputs, *outputs], "int64")
    except (RuntimeError, ValueError) as error:
        raise ExecutionError(f"TVM could not read {extern.name}: {cause_of(error)}") from error
    explanation = f"{extern.name}, a te.extern, as it is written"
    return part_by_tvm(function, extern.inputs, extern.outputs, processor, explanation)
