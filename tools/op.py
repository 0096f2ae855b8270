"""`opkiln.op`: one function that composes on `te.Tensor`s and runs on arrays."""

import functools
import sys
from collections.abc import Callable
from types import MethodType
from typing import Any

import numpy as np
from tvm import te

from opkiln.dsl.errors import ArgumentTypeError
from opkiln.dsl.te.tracing.state import DECLARING
from opkiln.tools.jit import scalars
from opkiln.tools.jit.chooser import Dynamic
from opkiln.tools.jit.function import Function, describe, scalar_slots, specializer, split
from opkiln.tools.jit.modules import is_module
from opkiln.tools.jit.template import freeze_call
from opkiln.tools.runtime.arrays import as_numpy, is_dynamo_compiling, is_on_gpu, is_torch


def op(
    fn: Callable[..., Any] | None = None,
    *,
    dynamic: Dynamic | None = None,
    keep_format: bool = False,
) -> Any:
    """Make `fn(*tensors, **attrs)`, a declaration in te, callable on arrays too.

    On NumPy arrays or torch tensors it builds a kernel, keeps it and runs it. An axis that meets
    a second size becomes a run-time dimension; `dynamic={0: ("n", None)}` says so up front.
    With `keep_format`, a `channels_last` tensor gives `channels_last` outputs.
    """
    if fn is None:
        return functools.partial(op, dynamic=dynamic, keep_format=keep_format)
    if not isinstance(keep_format, bool):
        raise ArgumentTypeError(f"keep_format is {keep_format!r}; it must be True or False")
    return Op(fn, dynamic, keep_format)


class Op(Function):
    """The result of `op`. torch.compile traces `__call__`, as far as the call of the bridge."""

    _recipe: tuple[Any, ...] | None = None  # the call that made it of another op

    def __init__(
        self, fn: Callable[..., Any], dynamic: Dynamic | None, keeps_format: bool = False
    ) -> None:
        super().__init__(fn, dynamic, keeps_format)
        if self._is_method:
            # torch.compile and torch.export take a module's `forward` for a plain function.
            @functools.wraps(fn)
            def method(*args: Any, **kwargs: Any) -> Any:
                return self(*args, **kwargs)

            self._function = method

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        tensors: list[Any] = []
        template = freeze_call(args, kwargs, tensors)
        is_plain = len(tensors) > 0  # PyTorch before 2.12 cannot trace `bool` of a list
        for tensor in tensors:
            if type(tensor) is not np.ndarray:
                is_plain = False
                if is_torch(tensor):
                    return _call_on_torch(self, args, kwargs, template, tensors)
        if not is_plain and (
            any(isinstance(t, te.Tensor) for t in tensors) or (not tensors and DECLARING.get())
        ):
            return self._declare(args, kwargs)
        if not tensors and any(map(is_module, [self._owner, *args, *kwargs.values()])):
            result = _call_on_torch(self, args, kwargs, template, tensors)
            if result is not None:
                return result
        if slots := scalar_slots(self, args, kwargs):
            template, tensors = split(args, kwargs, slots, scalars.as_array)
        if not is_plain:
            if any(type(t) is not np.ndarray and is_on_gpu(t) for t in tensors):
                given = [t[()] if type(t) is np.ndarray and not t.ndim else t for t in tensors]
                return specializer(self, template).gpu_kernel(*describe(tensors))(*given)
            tensors = [t if type(t) is np.ndarray else as_numpy(t, "an input", "") for t in tensors]
        return specializer(self, template).kernel(*describe(tensors))(*tensors)

    def __get__(self, instance: Any, kind: type | None = None) -> Any:
        """Bind as a function does, if the first parameter is `self`."""
        if instance is None or not self._is_method:
            return self
        if is_dynamo_compiling():  # it cannot make a method
            return functools.partial(self._function, instance)
        return MethodType(self._function, instance)

    def defvjp(self, vjp: Callable[..., Any]) -> Callable[..., Any]:
        """Use `vjp(inputs, output, head, **attrs)` in place of the derived gradient.

        It returns a `te.Tensor` or None for each input. For an op with several outputs, `output`
        and `head` are tuples.
        """
        if not callable(vjp):
            raise ArgumentTypeError(f"defvjp got {vjp!r}; it takes a function")
        self._vjp = vjp
        return vjp

    def __repr__(self) -> str:
        return f"<opkiln.op {self.__name__}>"

    def __reduce__(self) -> Any:
        """Pickle by name if the op has taken its function's, and without its kernels."""
        if getattr(sys.modules.get(self.__module__), self.__name__, None) is self:
            return self.__name__
        if (
            self._is_method
            and _member(sys.modules.get(self.__module__), self._fn.__qualname__) is self
        ):
            return self._fn.__qualname__
        state = {"_vjp": self._vjp, "_keeps_format": self._keeps_format}
        return *(self._recipe or (Op, (self._fn, self._dynamic))), state


def _member(module: Any, dotted_name: str) -> Any:
    return functools.reduce(lambda o, name: getattr(o, name, None), dotted_name.split("."), module)


def _call_on_torch(*arguments: Any) -> Any:
    # Even an import that has been done takes microseconds once a kernel has emptied the caches.
    call: Any = getattr(sys.modules.get("opkiln.tools.jit.pytorch.calls"), "call", None)
    if call is None:
        from opkiln.tools.jit.pytorch.calls import call
    return call(*arguments)
