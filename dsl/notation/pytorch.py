"""PyTorch's spellings of the table. This is imported only if PyTorch has been.

A call that has a `te` tensor or a run-time size among its arguments goes to the table. Any other
runs in PyTorch, so that plain code still gives numbers. Its result keeps a recipe, and if it later
meets a `te` tensor, the recipe is declared in its place: a mask stays arithmetic on indices.
"""

import contextlib
import functools
import operator
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import tvm_ffi
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _disable_current_modes
from tvm import ir, te, tirx

from opkiln.dsl.errors import Error, UnsupportedError
from opkiln.dsl.notation import methods, table
from opkiln.dsl.notation.operands import dtype_name
from opkiln.dsl.notation.overwriting import overwrite
from opkiln.dsl.te.tracing.state import DECLARING, current

_HOMES = {
    "": (torch, torch.Tensor),
    "torch": (torch,),
    "Tensor": (torch.Tensor,),
    "F": (torch.nn.functional,),
    "linalg": (torch.linalg,),
    "special": (torch.special,),
}
_RANDOM = ("rand", "bernoulli", "multinomial", "normal", "uniform_", "poisson", "exponential_")
# What hands out a tensor's memory, which may then change unseen.
_EXPOSING = ("numpy", "__array__", "__dlpack__", "__setitem__", "data_ptr", "untyped_storage")
_DEEPEST_RECIPE = 48


@functools.cache
def keys_by_function() -> dict[Any, str]:
    """Return the table's key for each of PyTorch's functions that has one."""
    found: dict[Any, str] = {}
    for key in sorted(table.FUNCTIONS, key=lambda key: "." in key):
        home, _, name = key.rpartition(".")
        found |= {getattr(owner, name): key for owner in _HOMES[home] if hasattr(owner, name)}
    return found


def _key_of(function: Any) -> tuple[str, bool]:
    """Return the key, or a name for what has none, and whether the operands are swapped."""
    name = getattr(function, "__name__", "")
    if name == "__get__":  # of a property
        return f"Tensor.{function.__self__.__name__}", False
    if function in keys_by_function():
        return keys_by_function()[function], False
    bare = name.strip("_").replace("div", "truediv").replace("floortruediv", "floordiv")
    if name.startswith("__") and (bare in methods.OPERATORS or bare[1:] in methods.OPERATORS):
        is_swapped = bare not in methods.OPERATORS
        if not is_swapped or bare[0] == "r":
            return methods.OPERATORS[bare[is_swapped:]], is_swapped
    home = getattr(function, "__module__", None) or ""
    return (
        f"{'F' if home.endswith(('.functional', '._nn')) and 'nn' in home else 'torch'}.{name}",
        False,
    )


def declared(function: Any, args: Any, options: dict[str, Any]) -> Any:
    """Return what the table declares for a call of one of PyTorch's functions."""
    (key, is_swapped), options = _key_of(function), dict(options)
    if key == "Tensor.__getitem__":
        args = args[0], args[1] if isinstance(args[1], tuple) else (args[1],)
    if key not in table.FUNCTIONS and key.endswith("_") and not key.endswith("__"):
        bare = key.rpartition(".")[2][:-1]
        if isinstance(args[0], te.Tensor):
            return getattr(args[0], f"{bare}_")(*args[1:], **options)
        if bare in ("add", "sub", "mul", "div"):
            return overwrite(bare, *args, **options)
    if options.pop("inplace", False) and key in table.FUNCTIONS and "dropout" not in key:
        return overwrite(key, *args, **options)
    return table.call(key, *(args[::-1] if is_swapped else args), **options)


@dataclass(frozen=True, eq=False)
class Recipe:
    """How the declaration made a torch tensor. Among the arguments are earlier recipes."""

    function: Any
    arguments: Any  # positional, and by keyword
    part: int | None  # which of several results
    dtype: Any
    depth: int

    @functools.cached_property
    def _tensor(self) -> Any:
        def made(value: Any) -> Any:
            return value._tensor if isinstance(value, Recipe) else value

        args, options = _mapped(self.arguments, made)
        with torch.enable_grad():
            result = declared(self.function, args, options)
        return result if self.part is None else result[self.part]

    def declare(self) -> te.Tensor | None:
        """Return the tensor as a formula, or None if the table cannot make it."""
        try:
            is_right = str(self._tensor.dtype) == dtype_name(self.dtype)
        except (Error, TypeError, AttributeError):
            return None
        return self._tensor if is_right else None


class _Random:
    """The recipe of a tensor that was drawn at random, or made from one that was."""

    def declare(self) -> None:
        raise UnsupportedError(
            "an operand is drawn at random in the declaration, which runs only once; draw it "
            "outside and pass it in, or fix this one draw with ops.constant"
        )


class _Declaring(TorchFunctionMode):
    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), options: Any = None
    ) -> Any:
        options = options or {}
        if DECLARING.get() is None:
            return function(*args, **options)
        leaves: list[Any] = []
        _mapped((args, options), leaves.append)
        if any(map(_is_symbolic, leaves)):
            return declared(function, args, options)
        if any(isinstance(leaf, ir.Node) for leaf in leaves):
            args, options = _mapped((args, options), _concrete)
        result = function(*args, **options)
        _remember(function, args, options, leaves, result)
        return result


def _remember(function: Any, args: Any, options: Any, leaves: list[Any], result: Any) -> None:
    recipes, name = current().recipes, getattr(function, "__name__", "")

    def recipe_of(value: Any) -> Any:
        reference, recipe = recipes.get(id(value), (None, value))
        return recipe if reference and reference() is value else value

    tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
    sources = [recipe_of(tensor) for tensor in tensors]
    depths = [source.depth for source in sources if isinstance(source, Recipe)]
    is_random = name.startswith(_RANDOM) or any(isinstance(s, _Random) for s in sources)
    is_change = name.endswith("_") and (name.startswith("__i") or not name.endswith("__"))
    is_change &= name not in ("__invert__", "__int__", "__index__", "__iter__")
    if is_change or name in _EXPOSING or options.get("inplace") or options.get("out") is not None:
        for key in [key for key, (_, recipe) in recipes.items() if isinstance(recipe, Recipe)]:
            del recipes[key]
        depths = [_DEEPEST_RECIPE]
    # What is made of captured tensors alone is computed once, and is a constant.
    is_formula = bool(depths) or not tensors or any(isinstance(leaf, ir.Node) for leaf in leaves)
    is_formula &= max(depths, default=0) < _DEEPEST_RECIPE
    is_formula &= not any(tensor.requires_grad for tensor in tensors)
    parts = enumerate(result) if isinstance(result, tuple | list) else [(None, result)]
    for part, made in parts:
        if isinstance(made, torch.Tensor) and is_random:
            recipes[id(made)] = weakref.ref(made), _Random()
        elif isinstance(made, torch.Tensor) and is_formula and all(made is not t for t in tensors):
            given, depth = _mapped((args, options), recipe_of), max(depths, default=0) + 1
            recipes[id(made)] = weakref.ref(made), Recipe(function, given, part, made.dtype, depth)


def _mapped(value: Any, change: Callable[[Any], Any]) -> Any:
    if type(value) in (tuple, list) or isinstance(value, tvm_ffi.Array | list):
        parts = [_mapped(part, change) for part in value]
        return parts if isinstance(value, list) else tuple(parts)
    if type(value) is dict:
        return {key: _mapped(part, change) for key, part in value.items()}
    if isinstance(value, slice):
        return slice(change(value.start), change(value.stop), change(value.step))
    return change(value)


def _is_symbolic(value: Any) -> bool:
    is_ours = isinstance(value, ir.Expr | te.TensorSlice | tirx.expr.ExprOp)
    return is_ours and not isinstance(value, tirx.IntImm | tirx.FloatImm)


def _concrete(value: Any) -> Any:
    if isinstance(value, ir.PrimType):
        return getattr(torch, str(value))
    return operator.attrgetter("value")(value) if isinstance(value, ir.Expr) else value


def torch_function(function: Any, types: Any, args: Any = (), options: Any = None) -> Any:
    """Serve as `__torch_function__`, without which PyTorch's parser refuses TVM's objects."""
    return _Declaring().__torch_function__(function, types, args, options)


def _limits(original: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """Call `torch.finfo` or `torch.iinfo`, which take no `__torch_function__`."""
    args, options = _mapped((args, options), _concrete)
    return original(*args, **options)


def _packed(skip: int, original: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """Pass sizes as one tuple: PyTorch takes a first one that has `__torch_function__` for all."""
    if len(args) > skip + 1 and isinstance(args[skip], ir.Expr):
        args = (*args[:skip], args[skip:])
    return original(*args, **options)


_OF_SIZES = "view reshape expand repeat tile new_zeros new_ones new_empty"
# By owner and name, as in `dsl/te/tracing/patches.py`, which puts them in place.
PATCHES: dict[tuple[Any, str], Callable[..., Any]] = {
    **{(torch, name): _limits for name in ("finfo", "iinfo")},
    **{
        (torch, n): functools.partial(_packed, 0)
        for n in ("zeros", "ones", "empty", "rand", "randn")
    },
    **{(torch.Tensor, name): functools.partial(_packed, 1) for name in _OF_SIZES.split()},
}


@contextlib.contextmanager
def watching() -> Iterator[None]:
    """Run a declaration on real tensors and with gradients on, whatever its caller has set.

    So `requires_grad` shows on all that is made from a parameter, and `no_grad` is its own.
    """
    with (
        _disable_current_modes(),
        torch._C._DisableFuncTorch(),
        torch.inference_mode(False),
        torch.enable_grad(),
        _Declaring(),
    ):
        yield
