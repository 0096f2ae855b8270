"""The table of whole-tensor functions, and the one way in which they are called.

A key is PyTorch's name. `exp` is both `torch.exp` and a method; `torch.cat`, `Tensor.view`,
`F.linear`, `linalg.norm` and `special.expit` are only what they say. Each function takes PyTorch's
arguments, with `x` for `input`. In this package the operators of a tensor call the table too.
"""

import difflib
import inspect
import sys
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

from opkiln.dsl import marks
from opkiln.dsl.errors import ArgumentError, ArgumentTypeError, Error, UnsupportedError
from opkiln.dsl.notation import sizes
from opkiln.dsl.notation.operands import plain
from opkiln.dsl.te.nodes import each_tensor
from opkiln.dsl.te.tracing.state import users_line

Function = TypeVar("Function", bound=Callable[..., Any])

FUNCTIONS: dict[str, Callable[..., Any]] = {}

_KEYWORDS = {"input": "x", "self": "x", "axis": "dim", "keepdims": "keepdim"}
# A kernel runs where its inputs are, and decides its own layouts.
_PLACEMENT = ("device", "pin_memory", "non_blocking", "memory_format")
_SUBSCRIPTS = {"Tensor.__getitem__": "x[...]", "Tensor.__setitem__": "x[...] = y"}
_ADVICE = {
    "median nanmedian mode quantile": "use kthvalue, or pick from the result of sort",
    "nonzero argwhere masked_select unique unique_consecutive bincount": "its shape depends on "
    "data; keep the shape, and mask with torch.where or masked_fill",
    "item tolist numpy": "the values are known only when the kernel runs; keep it a tensor, and "
    "choose with torch.where",
    "rand randn randint randperm rand_like randn_like randint_like bernoulli multinomial normal "
    "gumbel_softmax": "a kernel draws no random numbers; draw them outside, and pass them in",
    "index_copy index_reduce scatter_reduce masked_scatter": "use x[indices] = y, scatter, "
    "index_add or torch.where",
    "requires_grad requires_grad_ grad register_hook retain_grad backward": "one declaration "
    "serves calls with and without gradients; use detach, or a torch.autograd.Function",
    "_is_all_true": "it checks values, which are known only when the kernel runs; give a "
    "distribution validate_args=False",
    "view_as_complex view_as_real polar complex": "there are no complex numbers; keep the two "
    "parts apart, as in x[..., 0::2] and x[..., 1::2]",
}


def define(names: str) -> Callable[[Function], Function]:
    """Enter a function in the table under each of `names`."""

    def enter(function: Function) -> Function:
        for name in names.split():
            assert name not in FUNCTIONS, name
            FUNCTIONS[name] = function
        return function

    return enter


def call(name: str, /, *args: Any, **options: Any) -> Any:
    """Call the function `name` of the table. An error names it, and the user's line."""
    if name not in FUNCTIONS:
        raise UnsupportedError(why_missing(name))
    return run(name, FUNCTIONS[name], args, options)


def run(name: str, function: Callable[..., Any], args: Any, options: dict[str, Any]) -> Any:
    """Call `function` as an entry of the table is called."""
    if sizes.PENDING.get() is not None:  # one function of the table uses another
        return function(*plain(args), **_keywords(options))
    pending: dict[Any, tuple[Any, str]] = {}
    outer = sizes.PENDING.set(pending)
    try:
        args, options = plain(args), _keywords(options)
        _check_arguments(function, args, options)
        result = function(*args, **options)
    except MemoryError:
        raise
    except Exception as error:
        cause = (str(error).strip().splitlines() or [type(error).__name__])[-1]
        kind = ArgumentTypeError if isinstance(error, TypeError | AttributeError) else ArgumentError
        raised = type(error) if isinstance(error, Error) else kind
        raise raised(f"{_shown(name)}: {cause} ({users_line()})") from error
    finally:
        sizes.PENDING.reset(outer)
    for condition, message in pending.values():
        wording = f"{_shown(name)}: {message}"
        result = each_tensor(result, marks.require, condition, wording)
    return as_autograd_has_it(result)


def as_autograd_has_it(result: Any) -> Any:
    """Return `result`, with no gradient if the declaration made it under `torch.no_grad()`."""
    return result if is_recording() else each_tensor(result, marks.stop_gradient)


def is_recording() -> bool:
    torch = sys.modules.get("torch")
    return torch is None or torch.is_grad_enabled()


def why_missing(name: str) -> str:
    """Return the message for a function that is not in the table."""
    bare = name.rpartition(".")[2]
    advice = next((text for names, text in _ADVICE.items() if bare in names.split()), None)
    if advice is None:
        known = {key.rpartition(".")[2]: key for key in sorted(FUNCTIONS, key=len, reverse=True)}
        near = [_shown(known[n]) for n in difflib.get_close_matches(bare, known, 3, 0.6)]
        advice = f"the nearest are {', '.join(near)}; or " if near else ""
        advice += "write it with te.compute"
    return f"{_shown(name)} is not supported in a declaration: {advice} ({users_line()})"


def refuse(what: str, instead: str) -> NoReturn:
    raise UnsupportedError(f"{what} is not supported; {instead}")


def _shown(name: str) -> str:
    return _SUBSCRIPTS.get(name, name.removeprefix("Tensor."))


def _keywords(options: dict[str, Any]) -> dict[str, Any]:
    options = {_KEYWORDS.get(k, k): v for k, v in options.items() if k not in _PLACEMENT}
    if options.pop("out", None) is not None:
        refuse("out=", "use the tensor that it returns")
    if options.pop("requires_grad", False):
        refuse("requires_grad=True", "pass the tensor as an argument")
    if (layout := options.pop("layout", None)) is not None and str(layout) != "torch.strided":
        refuse(f"layout={layout}", "use a dense tensor")
    return {key: plain(value) for key, value in options.items()}


def _check_arguments(function: Callable[..., Any], args: Any, options: dict[str, Any]) -> None:
    signature = inspect.signature(function)
    try:
        signature.bind(*args, **options)
    except TypeError as error:
        taken = ", ".join(name for name in signature.parameters if not name.startswith("_"))
        raise ArgumentTypeError(f"{error}; it takes ({taken})") from None
