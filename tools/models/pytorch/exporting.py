"""A module as a build request, through `torch.export`."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import sympy
import torch
from torch.export.graph_signature import InputKind, OutputKind

from opkiln.dsl.errors import ArgumentError, ArgumentTypeError, Error, UnsupportedError
from opkiln.dsl.notation.operands import as_numpy, dtype_name
from opkiln.dsl.operators.sizes import shape_of
from opkiln.tools.compile.request import Request
from opkiln.tools.models.declaring import Input, constant, request_for, with_batch_norm
from opkiln.tools.models.pytorch.graph import (
    Reader,
    Spec,
    decompositions_from,
    describe,
    is_size,
    spec_of,
)
from opkiln.tools.runtime.shapes import match

_CHECKS = ("_assert_tensor_metadata", "_assert_scalar", "sym_constrain_range_for_size")
_LEAST_FREE_SIZE = 2  # PyTorch takes a smaller one to be fixed


def request_of(module: Any, examples: Any, dynamic: Any, target: Any, policy: Any) -> Request:
    patterns = _patterns(module, examples, {} if dynamic is None else dynamic)
    name, program = type(module).__name__, _exported(module, examples, patterns)
    signature, graph = program.graph_signature, program.graph
    if changed := [s.target for s in signature.output_specs if s.kind != OutputKind.USER_OUTPUT]:
        raise UnsupportedError(
            f"{name} changes {', '.join(changed)}, and a kernel changes no input; use eval()"
        )
    stored, given, weights = {**program.state_dict, **program.constants}, [], {}
    copies: dict[Any, np.ndarray] = {}
    for node, spec in zip(graph.find_nodes(op="placeholder"), signature.input_specs, strict=True):
        if spec.kind == InputKind.USER_INPUT:
            given.append(node)
        elif node.users:
            x = stored[spec.target]
            if (key := (x.data_ptr(), x.shape, x.stride(), x.dtype)) not in copies:  # or it is tied
                copies[key] = as_numpy(x.detach())
            weights[node] = copies[key]
    describe(graph.nodes)
    _fold_batch_norms(graph, weights)
    outputs = [node for node in graph.output_node().args[0] if node is not None]
    if not outputs or not all(hasattr(y, "meta") and type(spec_of(y)) is Spec for y in outputs):
        raise UnsupportedError(f"{name} must return tensors, and nothing else")
    guards = _guards(program, given)

    def declare(*tensors: Any) -> Any:
        pairs = list(zip(given, tensors, strict=True))
        axes = [p for node, x in pairs for p in zip(spec_of(node).shape, shape_of(x), strict=True)]
        reader = Reader({}, {formula: size for formula, size in axes[::-1] if formula.is_Symbol})
        with reader.nodes.declaring("the inputs", "inputs"):
            reader.values |= {n: reader.with_shape(x, spec_of(n).shape) for n, x in pairs}
            reader.values |= {node: constant(values) for node, values in weights.items()}
            for guard in guards:
                reader.require(guard)
        for node in graph.nodes:
            is_check = getattr(node.target, "_opname", "") in _CHECKS
            if node.op == "call_function" and not is_size(node) and not is_check:
                reader.declare(node)
        return reader.nodes.finished(name, lambda: [reader.values[y] for y in outputs])

    triples = zip(given, patterns, examples, strict=True)
    inputs = [Input(node.name, pattern, dtype_name(x.dtype)) for node, pattern, x in triples]
    return request_for(name, inputs, declare, target, policy)


def _patterns(module: Any, examples: Any, dynamic: Any) -> list[tuple[Any, ...]]:
    """Check the arguments, and return each input's shape with its dimensions' names."""
    if not isinstance(module, torch.nn.Module):
        raise ArgumentTypeError(
            f"module is a {type(module).__name__}; it must be a torch.nn.Module"
        )
    if not isinstance(examples, list | tuple) or not all(map(torch.is_tensor, examples)):
        raise ArgumentTypeError("example_inputs must be a tuple of tensors, such as (x,)")
    if not isinstance(dynamic, Mapping):
        raise ArgumentTypeError(f"dynamic is {dynamic!r}; it must be a dict such as {{0: ('n',)}}")
    patterns = [tuple(x.shape) for x in examples]
    for position, names in dynamic.items():
        is_list = isinstance(names, list | tuple) and all(isinstance(n, str | None) for n in names)
        if (
            position not in range(len(examples))
            or not is_list
            or len(names) != examples[position].ndim
        ):
            raise ArgumentError(
                f"dynamic[{position!r}] is {names!r}, which does not fit inputs of shapes "
                f"{[tuple(x.shape) for x in examples]}; it needs a name or None for each axis"
            )
        patterns[position] = tuple(
            n or size for n, size in zip(names, patterns[position], strict=True)
        )
    match([(f"input {i}", p) for i, p in enumerate(patterns)], [x.shape for x in examples])
    return patterns


def _exported(module: Any, examples: Sequence[Any], patterns: Sequence[Any]) -> Any:
    shapes, traced = torch.export.ShapesCollection(), []
    for x, pattern in zip(examples, patterns, strict=True):
        axes = [axis for axis, size in enumerate(pattern) if isinstance(size, str)]
        wider = [max(n, _LEAST_FREE_SIZE) if a in axes else n for a, n in enumerate(x.shape)]
        traced.append(x.new_zeros(wider))  # one tensor given twice would be one input
        shapes[traced[-1]] = dict.fromkeys(axes, torch.export.Dim.DYNAMIC)
    try:
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            program = torch.export.export(module, tuple(traced), dynamic_shapes=shapes)
            return program.run_decompositions(
                decompositions_from(torch.export.default_decompositions())
            )
    except (Error, MemoryError):
        raise
    except Exception as error:
        cause = "\n".join(str(error).strip().splitlines()[:3])
        raise UnsupportedError(
            f"torch.export could not trace {type(module).__name__}: {type(error).__name__}: {cause}"
        ) from error


def _guards(program: Any, inputs: Sequence[Any]) -> list[Any]:
    """Return the conditions on sizes under which the graph holds, but for their not being 1."""
    free = [n for node in inputs for n in node.meta["val"].shape if isinstance(n, torch.SymInt)]
    if not free:
        return []
    known = free[0].node.shape_env
    guards = [known.replace(guard.expr) for guard in known.guards]
    for symbol, limits in program.range_constraints.items():
        if limits.lower > _LEAST_FREE_SIZE:
            guards.append(sympy.Ge(symbol, limits.lower, evaluate=False))
        if isinstance(limits.upper, sympy.Integer):
            guards.append(sympy.Le(symbol, limits.upper, evaluate=False))
    parts = dict.fromkeys(part for guard in guards for part in sympy.And.make_args(guard))
    return [part for part in parts if not (isinstance(part, sympy.Ne) and 1 in part.args)]


def _fold_batch_norms(graph: Any, weights: dict[Any, np.ndarray]) -> None:
    """Move each normalisation by fixed statistics into the convolution before it."""
    aten = torch.ops.aten
    target = aten._native_batch_norm_legit_no_training.default
    for node in graph.find_nodes(op="call_function", target=target):
        conv, *statistics, _, epsilon = node.args
        if conv.target is not aten.convolution.default or len(conv.users) > 1 or conv.args[6]:
            continue
        weight, bias = conv.args[1:3]
        is_fixed = all(x in weights for x in (weight, bias or weight, *statistics))
        if not is_fixed or any(user.args[1] != 0 for user in node.users):
            continue
        fixed = [weights[x] for x in statistics]
        for place, values in enumerate(
            with_batch_norm(weights[weight], weights.get(bias), fixed, epsilon), 1
        ):
            with graph.inserting_before(next(iter(graph.nodes))):
                conv.update_arg(place, made := graph.placeholder("folded"))
            weights[made] = values
            describe([made])
        for user in list(node.users):
            user.replace_all_uses_with(conv)
            graph.erase_node(user)
        graph.erase_node(node)
    for node in [node for node in weights if not node.users]:
        del weights[node]
