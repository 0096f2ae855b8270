"""Large torch tensors that a declaration makes, computed only if something reads their values.

With fixed sizes, a mask or a bias over all pairs of tokens would take gigabytes at each trace, and
the kernel needs only its recipe.
"""

import contextlib
import math
import weakref
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from opkiln.dsl.notation import pointwise, table
from opkiln.dsl.te.tracing.state import current

LARGE = 1 << 20  # elements
_MOST_CALLS = 64  # behind one tensor, where a shared one counts at each use

_FILLS = ("zeros", "ones", "full")
_VIEWS = ("__getitem__", "unsqueeze", "squeeze", "expand", "view", "transpose", "permute", "T")
_CONVERSIONS = ("to", "type_as", "bool", "int", "long", "half", "bfloat16", "float", "double")
_SAME_SHAPE = (*_CONVERSIONS, "tril", "triu", "zeros_like", "ones_like", "full_like")
_PROPERTIES = ("shape", "ndim", "dtype", "device", "requires_grad")
_QUESTIONS = {getattr(torch.Tensor, name).__get__ for name in _PROPERTIES}
_QUESTIONS |= {torch.Tensor.dim, torch.Tensor.size, torch.Tensor.numel}


@dataclass(frozen=True, eq=False)
class _Call:
    """A call whose result never changes: its tensors are other such calls, or private copies."""

    function: Any
    arguments: Any  # positional, and by keyword
    dtype: torch.dtype  # of the result, whatever the default has become
    count: int  # of this call and those behind it

    def evaluate(self) -> torch.Tensor:
        args, options = tree_map_only(_Call, _Call.evaluate, self.arguments)
        return self.function(*args, **options).to(self.dtype)


class Deferred(torch.Tensor):
    """A tensor with no memory. Asked for more than its type, it turns into a plain tensor."""

    _call: _Call
    _viewed: torch.Tensor | None = None  # whose memory it shares
    _views: list[weakref.ref["Deferred"]]
    _computed: torch.Tensor | None = None

    def __new__(cls, shape: Any, dtype: torch.dtype) -> "Deferred":
        made = torch.Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device="cpu")
        torch._C._set_throw_on_mutable_data_ptr(made)  # the declaration is then traced again
        made._views = []
        return made

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function not in _QUESTIONS:
            tree_map_only(Deferred, _make_plain, (args, kwargs))
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Serve TorchScript and C++, which hold the tensor as it is."""
        args, kwargs = tree_map_only(Deferred, _values, (args, kwargs or {}))
        return function(*args, **kwargs)


def _values(tensor: Any) -> Any:
    if type(tensor) is not Deferred:
        return tensor
    if tensor._viewed is not None:
        _values(tensor._viewed)
    elif tensor._computed is None:
        with torch._C.DisableTorchFunction(), torch.inference_mode(False):
            _fill(tensor, tensor._call.evaluate())
    return tensor._computed


def _fill(tensor: Deferred, values: torch.Tensor) -> None:
    """Give a tensor its values, and its views theirs, before its layout can change."""
    tensor._computed = values
    for reference in tensor._views:
        if (view := reference()) is not None:
            args, options = view._call.arguments
            _fill(view, view._call.function(values, *args[1:], **options))


def _make_plain(tensor: Any) -> None:
    """Do as `torch.utils.swap_tensors`, which would refuse a tensor with a weak reference."""
    if type(tensor) is Deferred:
        _make_plain(tensor._viewed)
        torch._C._swap_tensor_impl(tensor, _values(tensor))
        del tensor._call, tensor._viewed, tensor._views, tensor._computed
        tensor.__class__ = torch.Tensor


def _is_unread(tensor: Any) -> bool:
    """Return whether a tensor is deferred, and nothing can have changed it since its call."""
    return type(tensor) is Deferred and tensor._computed is None


def settle() -> None:
    """Make plain the tensors that outlive the declaration."""
    for reference in current().deferred or ():
        _make_plain(reference())


def call(key: str, function: Any, args: Any, options: dict[str, Any]) -> Any:
    """Return the result of a call. `key` is its name in the table, if it changes no memory."""
    leaves, made, deferred = tree_leaves((args, options)), None, current().deferred
    count = 1 + sum(leaf._call.count for leaf in leaves if type(leaf) is Deferred)
    is_wanted = deferred is not None and key in table.FUNCTIONS and count <= _MOST_CALLS
    if is_wanted and _is_plain(options) and all(map(_may_wait, leaves)):
        # The call itself will say what is wrong with it.
        with contextlib.suppress(RuntimeError, ValueError, TypeError, IndexError):
            tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
            made = _stand_in(key, function, args, options, tensors)
    if made is None or deferred is None:
        for leaf in () if function in _QUESTIONS else leaves:
            _make_plain(leaf)  # a setter would not ask its value's class
        return function(*args, **options)
    if not any(made is leaf for leaf in leaves):
        frozen = tree_map_only(torch.Tensor, _frozen, (args, options))
        made._call = _Call(function, frozen, made.dtype, count)
        made._viewed = args[0] if key.rpartition(".")[2] in _VIEWS else None
        deferred.append(weakref.ref(made))
        if made._viewed is not None:
            args[0]._views.append(deferred[-1])
    return made


def _is_plain(options: dict[str, Any]) -> bool:
    """Return whether a call makes an ordinary tensor, in the modes that a later one will have."""
    is_usual = torch.get_default_dtype() is torch.float32 and not torch.is_inference_mode_enabled()
    is_here = str(options.get("device") or "cpu") == "cpu"
    return is_usual and is_here and not options.get("requires_grad")


def _may_wait(argument: Any) -> bool:
    """Return whether an argument's present value is cheap to keep."""
    if not isinstance(argument, torch.Tensor):
        return not isinstance(argument, np.ndarray)
    if type(argument) is not torch.Tensor:
        return _is_unread(argument)
    is_plain = argument.is_cpu and argument.layout is torch.strided and not argument.is_nested
    return is_plain and not argument.requires_grad and argument.numel() < LARGE


def _frozen(tensor: torch.Tensor) -> Any:
    return tensor._call if isinstance(tensor, Deferred) else tensor.clone()


def _stand_in(
    key: str, function: Any, args: Any, options: dict[str, Any], tensors: list[torch.Tensor]
) -> Any:
    """Return a `Deferred` like the result, or the argument that is the result, or None."""
    name = key.rpartition(".")[2]
    if name in _FILLS and not tensors:
        like = function(*args, **options | {"device": "meta"})
        if name == "full":
            function((1,), *args[1:], **options)  # "meta" would let a value overflow
        return Deferred(like.shape, like.dtype) if like.numel() >= LARGE else None
    if name in _VIEWS and len(tensors) == 1 and _is_unread(args[0]):
        whole = torch.empty(args[0].shape, dtype=args[0].dtype, device="meta")
        like = function(whole, *args[1:], **options)
        return Deferred(like.shape, like.dtype) if like._base is whole else None
    if table.FUNCTIONS[key].__module__ == pointwise.__name__:
        shape = np.broadcast_shapes(*(tensor.shape for tensor in tensors))
    else:
        shape = args[0].shape if name in _SAME_SHAPE and args else ()
    if math.prod(shape) < LARGE:
        return None
    # One element gives the dtype. On "meta", arithmetic would import Dynamo, which takes a second.
    small, named = tree_map_only(torch.Tensor, _one_element, (args, options))
    sample = function(*small, **named)
    if small and sample is small[0]:
        return args[0]
    return Deferred(shape, sample.dtype) if type(sample) is torch.Tensor and sample.is_cpu else None


def _one_element(tensor: torch.Tensor) -> torch.Tensor:
    return torch.ones((1,) * tensor.ndim, dtype=tensor.dtype)
