"""Write an operator once in TVM's te; get its gradient, a fast kernel and a check."""

import importlib
from typing import TYPE_CHECKING, Any

from opkiln.dsl import process as _process  # noqa: F401  (it must see any later fork)

if TYPE_CHECKING:
    from opkiln import kernel_exec, ops
    from opkiln.dsl.autodiff import differentiate
    from opkiln.dsl.errors import Error
    from opkiln.tools.build import build
    from opkiln.tools.check.checker import check
    from opkiln.tools.check.report import Report
    from opkiln.tools.gradients import grad, value_and_grad
    from opkiln.tools.models import from_onnx, from_torch
    from opkiln.tools.op import op
    from opkiln.tools.policy import Policy, Strategy
    from opkiln.tools.runtime.kernel import Kernel
    from opkiln.tools.runtime.load import load
    from opkiln.tools.tuning.tune import tune

__all__ = [
    "Error",
    "Kernel",
    "Policy",
    "Report",
    "Strategy",
    "build",
    "check",
    "differentiate",
    "from_onnx",
    "from_torch",
    "grad",
    "kernel_exec",
    "load",
    "op",
    "ops",
    "tune",
    "value_and_grad",
]

# Importing TVM takes seconds, so each name is fetched from its module when first used.
_HOMES = {
    "Error": "dsl.errors",
    "Kernel": "tools.runtime.kernel",
    "Policy": "tools.policy",
    "Report": "tools.check.report",
    "Strategy": "tools.policy",
    "build": "tools.build",
    "check": "tools.check.checker",
    "differentiate": "dsl.autodiff",
    "from_onnx": "tools.models",
    "from_torch": "tools.models",
    "grad": "tools.gradients",
    "load": "tools.runtime.load",
    "op": "tools.op",
    "tune": "tools.tuning.tune",
    "value_and_grad": "tools.gradients",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'opkiln' has no attribute {name!r}")
    try:
        module = importlib.import_module(f"opkiln.{_HOMES.get(name, name)}")
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"opkiln.{name} needs {error.name}, which is not installed; `pip install opkiln` adds "
            "the compiler, and without it only opkiln.load and its kernels work",
            name=error.name,
        ) from error
    value = globals()[name] = getattr(module, name) if name in _HOMES else module
    return value


def __dir__() -> list[str]:
    return list(__all__)
