"""The `torch.library` operator `opkiln::call`, through which tracers and modes see an op.

Its arguments are the tensors and a key, which stands for the op and its attributes.
"""

from collections.abc import Sequence
from typing import NoReturn

import torch
from torch._functorch.pyfunctorch import retrieve_current_functorch_interpreter
from torch._subclasses.functional_tensor import FunctorchFunctionalizeAPI

from opkiln.dsl.errors import UnsupportedError
from opkiln.tools.jit.pytorch import launch
from opkiln.tools.jit.pytorch.autograd import Transformable, with_autograd
from opkiln.tools.jit.pytorch.fake import fake_outputs
from opkiln.tools.jit.pytorch.keys import lookup, record


def _run(inputs: Sequence[torch.Tensor], key: str) -> list[torch.Tensor]:
    return launch.run(lookup(key), inputs)


def _run_fake(inputs: Sequence[torch.Tensor], key: str) -> list[torch.Tensor]:
    function = lookup(key)
    function.refresh()
    outputs, declaration = fake_outputs(function.fn, inputs)
    record(function).single = declaration.single
    return outputs


def _run_with_autograd(inputs: Sequence[torch.Tensor], key: str) -> list[torch.Tensor]:
    return list(with_autograd(lookup(key), inputs))


def _run_transformed(inputs: Sequence[torch.Tensor], key: str) -> list[torch.Tensor]:
    """Take the call before `torch.func` does, which knows no derivative of a custom operator."""
    transform = retrieve_current_functorch_interpreter()
    if transform.key() != torch._C._functorch.TransformType.Functionalize:
        return list(Transformable.apply(lookup(key), *inputs))
    functional = FunctorchFunctionalizeAPI(transform)
    unwrapped = functional.unwrap_tensors(tuple(inputs))
    with functional.redispatch_to_next():
        outputs = CALL(unwrapped, key)
    return list(functional.wrap_tensors(tuple(outputs)))


def _refuse_old_batching(inputs: Sequence[torch.Tensor], key: str) -> NoReturn:
    raise UnsupportedError(
        "an op cannot run under is_grads_batched=True or vectorize=True of torch.autograd; "
        "use torch.func.jacrev, jacfwd or vmap"
    )


_library = torch.library.Library("opkiln", "FRAGMENT")
_library.define("call(Tensor[] inputs, str key) -> Tensor[]", tags=(torch.Tag.pt2_compliant_tag,))
_library.impl("call", _run, "CompositeExplicitAutograd")
_library.impl("call", _run_with_autograd, "Autograd")
_library.impl("call", _run_transformed, "FuncTorchDynamicLayerFrontMode")
_library.impl("call", _refuse_old_batching, "Batched")
torch.library.register_fake("opkiln::call", _run_fake, lib=_library)

CALL = torch.ops.opkiln.call.default
