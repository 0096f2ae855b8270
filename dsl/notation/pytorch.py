"""PyTorch's spellings of the table. This is imported only if PyTorch has been.

A call that has a `te` tensor or a run-time size among its arguments goes to the table. Any other
runs in PyTorch, so that plain code still gives numbers. Its result keeps a recipe, and if it later
meets a `te` tensor, the recipe is declared in its place: a mask stays arithmetic on indices.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import FrameType, FunctionType
from typing import Any

import torch
import tvm_ffi
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _disable_current_modes
from tvm import ir, te, tirx

from opkiln.dsl.errors import Error, UnsupportedError
from opkiln.dsl.notation import custom, deferring, methods, table
from opkiln.dsl.notation.operands import dtype_name, plain
from opkiln.dsl.notation.overwriting import key_in_place, new_value, overwrite, refusal
from opkiln.dsl.process import cached_property
from opkiln.dsl.te.tracing.guards import Guards
from opkiln.dsl.te.tracing.questions import forgive_probe
from opkiln.dsl.te.tracing.state import DECLARING, Overwrite, current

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
_COMPOSITES = ("multi_head_attention_forward",)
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
    if name.startswith(("linalg_", "special_", "fft_")):
        return name.replace("_", ".", 1), False
    home = getattr(function, "__module__", None) or ""
    return f"{'F' if home in ('torch.nn.functional', 'torch._C._nn') else 'torch'}.{name}", False


def declared(function: Any, args: Any, options: dict[str, Any]) -> Any:
    """Return what the table declares for a call of one of PyTorch's functions."""
    (key, is_swapped), options = _key_of(function), dict(options)
    name = key.rpartition(".")[2]
    if name in ("__getitem__", "__setitem__"):
        args = args[0], args[1] if isinstance(args[1], tuple) else (args[1],), *args[2:]
    if key in ("Tensor.shape", "Tensor.dtype", "Tensor.ndim"):
        return getattr(plain(args[0]), name)
    if name in _COMPOSITES:
        # PyTorch's own code for it then runs, in place of handing the call over.
        scope = function.__globals__ | {"has_torch_function": lambda tensors: False}
        with _Declaring():
            own = FunctionType(function.__code__, scope, name, function.__defaults__)
            return own(*args, **options)
    is_asked = options.pop("inplace", False) and key in table.FUNCTIONS and "dropout" not in key
    if changing := key if is_asked or name == "__setitem__" else key_in_place(name):
        label = f"{name} with inplace=True" if is_asked else name
        change = _replace if isinstance(args[0], torch.Tensor) else overwrite
        return change(label, changing, *args, **options)
    return table.call(key, *(args[::-1] if is_swapped else args), **options)


def _replace(name: str, key: str, x: Any, /, *args: Any, **options: Any) -> Any:
    """Change a torch tensor that the declaration made. From now on it stands for a `te` tensor."""
    recipes = current().recipes
    if _recipe_of(x) is x or x._base is not None:
        raise UnsupportedError(refusal(name))
    value = new_value(name, key, old := plain(x), *args, **options)
    current().overwrites.append(Overwrite(old.op, value.op, refusal(name)))
    if not isinstance(_recipe_of(x), Recipe):  # so other recipes may hold the tensor itself
        _forget_recipes()
    for place, (reference, _) in list(recipes.items()):
        if (other := reference()) is not None and other.is_set_to(x) | (other._base is x):
            recipes[place] = reference, _Declared(value) if other is x else _Refused(refusal(name))
    return x


def _recipe_of(value: Any) -> Any:
    """Return the recipe of a tensor that the declaration made, and anything else as it is."""
    reference, recipe = current().recipes.get(id(value), (None, value))
    return recipe if reference and reference() is value else value


@dataclass(frozen=True, eq=False)
class Recipe:
    """How the declaration made a torch tensor. Among the arguments are earlier recipes."""

    function: Any
    arguments: Any  # positional, and by keyword
    part: int | None  # which of several results
    dtype: Any
    depth: int

    @cached_property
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


@dataclass(frozen=True, eq=False)
class _Declared:
    """In place of a recipe: what the tensor stands for, or None for the values that it holds."""

    tensor: te.Tensor | None

    def declare(self) -> te.Tensor | None:
        return self.tensor


@dataclass(frozen=True)
class _Refused:
    """In place of a recipe: why the tensor, and all that is made of it, cannot be declared."""

    message: str

    def declare(self) -> None:
        raise UnsupportedError(self.message)


_AS_IT_IS = _Declared(None)
_DRAWN = _Refused(
    "an operand is drawn at random in the declaration, which runs only once; draw it outside and "
    "pass it in, or fix this one draw with ops.constant"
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
            forgive_probe()
            return declared(function, args, options)
        args, options = _mapped((args, options), _concrete)
        is_pure = not _may_change_memory(function, options)
        result = deferring.call(_key_of(function)[0] if is_pure else "", function, args, options)
        _remember(function, args, options, leaves, result)
        return result


def _remember(function: Any, args: Any, options: Any, leaves: list[Any], result: Any) -> None:
    recipes, name = current().recipes, getattr(function, "__name__", "")
    tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
    sources = list(map(_recipe_of, tensors))
    depths = [source.depth for source in sources if isinstance(source, Recipe)]
    refused = [source for source in sources if isinstance(source, _Refused)]
    refused += [_DRAWN] * name.startswith(_RANDOM)
    # What is made of captured tensors alone is computed once, and is a constant.
    is_own = not tensors or any(not isinstance(source, torch.Tensor) for source in sources)
    is_formula = bool(depths) or not tensors or any(isinstance(leaf, ir.Node) for leaf in leaves)
    is_formula &= max(depths, default=0) < _DEEPEST_RECIPE
    is_formula &= not any(tensor.requires_grad for tensor in tensors)
    if _may_change_memory(function, options):
        _forget_recipes()
        is_formula, result = False, args[0] if result is None else result
    elif any(result is tensor for tensor in tensors):
        return
    for part, made in enumerate(result) if isinstance(result, tuple | list) else [(None, result)]:
        if not isinstance(made, torch.Tensor):
            continue
        if refused:
            recipes[id(made)] = weakref.ref(made), refused[0]
        elif is_formula:
            given = _mapped((args, options), _as_argument)
            recipe = Recipe(function, given, part, made.dtype, max(depths, default=0) + 1)
            recipes[id(made)] = weakref.ref(made), recipe
        elif is_own and not any(s is made or s is made._base for s in sources):  # not captured
            recipes[id(made)] = weakref.ref(made), _AS_IT_IS


def _forget_recipes() -> None:
    recipes = current().recipes
    stale = [place for place, (_, recipe) in recipes.items() if isinstance(recipe, Recipe)]
    recipes |= {place: (recipes[place][0], _AS_IT_IS) for place in stale}


def _as_argument(value: Any) -> Any:
    return recipe if isinstance(recipe := _recipe_of(value), Recipe) else value


def _may_change_memory(function: Any, options: Any) -> bool:
    if (name := getattr(function, "__name__", "")) == "__set__":  # of a property
        return function.__self__.__name__ == "data"
    is_operator = name.startswith("__i") and name[3:-2] in methods.OPERATORS
    is_method = name.endswith("_") and not name.endswith("__")
    is_asked = options.get("inplace") or options.get("out") is not None
    return bool(is_operator or is_method or is_asked or name in _EXPOSING)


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
    if isinstance(value, torch.Tensor):
        return isinstance(recipe := _recipe_of(value), _Declared) and recipe is not _AS_IT_IS
    is_ours = isinstance(value, ir.Expr | te.TensorSlice | tirx.expr.ExprOp)
    return is_ours and not isinstance(value, tirx.IntImm | tirx.FloatImm)


def _concrete(value: Any) -> Any:
    if isinstance(value, ir.PrimType):
        return getattr(torch, str(value))
    return value.value if isinstance(value, ir.Expr) else value


def torch_function(function: Any, types: Any, args: Any = (), options: Any = None) -> Any:
    """Serve as `__torch_function__`, without which PyTorch's parser refuses TVM's objects."""
    return _Declaring().__torch_function__(function, types, args, options)


def for_a_dtype(frame: FrameType) -> Callable[..., Any]:
    """Return a dtype's `__torch_function__`, unless `frame` may be calling PyTorch's own `finfo`.

    That would accept the dtype, and then read its memory as one of PyTorch's.
    """
    for value in map(frame.f_globals.get, frame.f_code.co_names):
        if isinstance(value, type) and value.__module__ == "torch" and "info" in value.__name__:
            raise AttributeError("__torch_function__")
    return torch_function


def _limits(original: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """Call `torch.finfo` or `torch.iinfo`, which take no `__torch_function__`."""
    args, options = _mapped((args, options), _concrete)
    return original(*args, **options)


def _packed(skip: int, original: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """Pass sizes as one tuple: PyTorch takes a first one that has `__torch_function__` for all."""
    if len(args) > skip + 1 and isinstance(args[skip], ir.Expr):
        args = (*args[:skip], args[skip:])
    return original(*args, **options)


def _dtype_of_mask(original: Callable[..., Any], mask: Any) -> Any:
    return _concrete(mask.dtype) if isinstance(mask, te.Tensor) else original(mask)


def _is_causal(original: Callable[..., Any], mask: Any, hint: Any = None, size: Any = None) -> bool:
    """Take only the caller's word for it. PyTorch would look at the values, to save some time."""
    return hint is True


def _checked(original: Callable[..., Any], kind: Any, cond: Any, *rest: Any, **named: Any) -> Any:
    """Serve `torch._check`, which takes nothing but a bool. A condition on sizes is a guard."""
    if isinstance(cond, ir.Expr | tirx.expr.ExprOp):
        guards = current().guards or Guards({})
        cond = guards.truth(guards.read(tirx.convert(cond)), None)
    return original(kind, cond, *rest, **named)


# What PyTorch's attention layers ask of a mask, by means that no `__torch_function__` sees.
_OF_ATTENTION: dict[tuple[Any, str], Callable[..., Any]] = {
    (torch, "_check_with"): _checked,
    (torch.nn.functional, "_none_or_dtype"): _dtype_of_mask,
    (torch.nn.modules.transformer, "_detect_is_causal_mask"): _is_causal,
    (torch.backends.mha, "get_fastpath_enabled"): lambda original: False,
}
_OF_SIZES = "view reshape expand repeat tile new_zeros new_ones new_empty"
# By owner and name, as in `dsl/te/tracing/patches.py`, which puts them in place.
PATCHES: dict[tuple[Any, str], Callable[..., Any]] = {
    **{place: patch for place, patch in _OF_ATTENTION.items() if hasattr(*place)},
    **{(torch, name): _limits for name in ("finfo", "iinfo")},
    (torch, "is_tensor"): lambda original, x: isinstance(x, te.Tensor) or original(x),
    **{
        (torch, n): functools.partial(_packed, 0)
        for n in ("zeros", "ones", "empty", "rand", "randn")
    },
    **{(torch.Tensor, name): functools.partial(_packed, 1) for name in _OF_SIZES.split()},
}
# These are put in place as they are, and see to other threads themselves.
REPLACEMENTS: dict[tuple[Any, str], Any] = {(custom.BASE, "apply"): classmethod(custom.apply)}


@contextlib.contextmanager
def _without_function_modes() -> Iterator[None]:
    """Set the caller's modes aside. That of `torch.export` would record a change of grad mode."""
    with contextlib.ExitStack() as stack:
        for _ in range(torch._C._len_torch_function_stack()):
            stack.enter_context(torch.overrides._pop_mode_temporarily())
        yield


@contextlib.contextmanager
def watching() -> Iterator[None]:
    """Run a declaration on real tensors, with gradients on and autocast off, whatever is set.

    So `requires_grad` shows on all that is made from a parameter, and `no_grad` is its own.
    """
    with (
        _without_function_modes(),
        _disable_current_modes(),
        torch._C._DisableFuncTorch(),
        torch._C._DisableAutocast(),
        torch.inference_mode(False),
        torch.enable_grad(),
        _Declaring(),
    ):
        yield
    deferring.settle()
