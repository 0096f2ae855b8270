"""PyTorch's own OpInfo samples, run through the table and compared with PyTorch.

    python -m tests.dsl.notation.opinfo [--evaluate] [NAME ...]

Every float32 sample of every operator that the table has is declared, compiled and run, for its
values and its gradients. With --evaluate, the evaluator runs the declaration in place of a kernel.
An element agrees within 1e-4 of itself, plus 1e-5 of 1 or of the median size, whichever is more.
"""

import argparse
import collections
import functools
import operator
import warnings
import zlib

import numpy as np
import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree as pytree

import opkiln
from opkiln.dsl.evaluator import Evaluator, evaluate
from opkiln.dsl.evaluator.values import distance
from opkiln.dsl.notation import FUNCTIONS
from opkiln.dsl.te.trace import trace

SAMPLES_PER_KERNEL = 12


@functools.cache
def operators():
    """By name, the records of the table's functions, less those with no defined result."""

    def is_mapped(name):
        name = name.replace("nn.functional.", "F.")
        return any(f"{home}{name}" in FUNCTIONS for home in ("", "torch.", "Tensor."))

    return {
        op.full_name: op
        for op in op_db
        if is_mapped(op.name)
        and "empty" not in op.name
        and torch.float32 in op.supported_dtypes("cpu")
    }


class Case:
    """One sample, with what PyTorch gives for it in float32 and in float64."""

    def __init__(self, op, sample):
        self.op, self.text = op, sample.summary()
        given = (sample.input, sample.args, sample.kwargs)
        self.leaves, self.structure = pytree.tree_flatten(given)
        self.places = [i for i, leaf in enumerate(self.leaves) if torch.is_tensor(leaf)]
        self.inputs = [self.leaves[i].detach().clone() for i in self.places]
        self.wrt = [k for k, i in enumerate(self.places) if self.leaves[i].requires_grad]
        self.heads = None
        self.expected = self.by_pytorch(torch.float32)

    def call(self, tensors):
        leaves = list(self.leaves)
        for place, tensor in zip(self.places, tensors, strict=True):
            leaves[place] = tensor
        first, args, kwargs = pytree.tree_unflatten(leaves, self.structure)
        function = operator.getitem if self.op.name == "__getitem__" else self.op.op
        result = function(first, *args, **kwargs)
        return list(result) if isinstance(result, tuple | list) else [result]

    def by_pytorch(self, dtype):
        tensors = [
            t.to(dtype if t.dtype == torch.float32 else t.dtype, copy=True) for t in self.inputs
        ]
        wrt = [tensors[k].requires_grad_() for k in self.wrt]
        outputs = self.call(tensors)
        if self.heads is None:
            self.live = [i for i, y in enumerate(outputs) if y.requires_grad and wrt]
            self.heads = [torch.randn_like(outputs[i]).contiguous() for i in self.live]
        if self.live:
            live = [outputs[i] for i in self.live]
            heads = [head.to(y.dtype) for head, y in zip(self.heads, live, strict=True)]
            outputs += torch.autograd.grad(live, wrt, heads, materialize_grads=True)
        return [y.detach() for y in outputs]

    def declare(self, tensors):
        inputs, heads = tensors[: len(self.inputs)], tensors[len(self.inputs) :]
        outputs = self.call(inputs)
        if not self.live:
            return outputs
        live, wrt = [outputs[i] for i in self.live], [inputs[k] for k in self.wrt]
        return outputs + opkiln.differentiate(live, wrt, list(heads))

    def is_only_rounded(self, results):
        """The declaration agrees in float64, and the kernel is within its bound on rounding."""
        samples, shapes, dtypes, arrays = _together([self])
        declared = trace(samples, shapes, dtypes)
        estimates = Evaluator(declared.inputs, declared.outputs).estimates(arrays)
        names = [str(y.dtype) for y in declared.outputs]
        return not self.fault([e.values for e in estimates], names) and all(
            y.shape == e.values.shape and (distance(y, e.values) <= e.error).all()
            for y, e in zip(results, estimates, strict=True)
        )

    def fault(self, results, dtypes):
        """What is wrong with `results`, if anything."""
        if len(results) != len(self.expected):
            return f"{len(results)} results, for {len(self.expected)}"
        for i, (actual, expected) in enumerate(zip(results, self.expected, strict=True)):
            if (actual.shape, f"torch.{dtypes[i]}") != (expected.shape, str(expected.dtype)):
                return (
                    f"result {i} is {dtypes[i]}{actual.shape}, for {expected.dtype}{expected.shape}"
                )
            agrees = _agrees(actual, expected)
            if not agrees.all() and expected.is_floating_point():
                # PyTorch's own float32 result may be the one that rounding has moved.
                agrees |= _agrees(actual, self.by_pytorch(torch.float64)[i])
            if not agrees.all():
                wanted = expected.double().numpy()[~agrees][:3]
                return f"result {i} has {actual[~agrees][:3]}, for {wanted}"
        return None


def _agrees(actual, expected):
    if not expected.is_floating_point():
        return np.asarray(actual == expected.numpy())
    wanted = expected.double().numpy()
    # A sum errs in proportion to its terms, and not to what is left when they cancel.
    typical = np.median(np.abs(wanted[np.isfinite(wanted)])) if np.isfinite(wanted).any() else 0
    close = np.isclose(actual.astype("float64"), wanted, 1e-4, 1e-5 * max(typical, 1), True)
    return np.asarray(close)


def samples_of(op):
    torch.manual_seed(zlib.crc32(op.full_name.encode()))
    return list(op.sample_inputs_func(op, "cpu", torch.float32, op.supports_autograd))


def _together(cases):
    """One declaration of all of `cases`, with its shapes, dtypes and arrays."""
    tensors = [t for case in cases for t in (*case.inputs, *case.heads)]

    def samples(*given):
        rest = iter(given)
        return [y for c in cases for y in c.declare([next(rest) for _ in (*c.inputs, *c.heads)])]

    dtypes = [str(t.dtype).removeprefix("torch.") for t in tensors]
    wide = [t.double() if t.is_floating_point() else t for t in tensors]
    arrays = [t.numpy().astype(dtype) for t, dtype in zip(wide, dtypes, strict=True)]
    return samples, [a.shape for a in arrays], dtypes, arrays


def _run(cases, compiled):
    samples, shapes, dtypes, arrays = _together(cases)
    if compiled:
        results = opkiln.build(samples, shapes, dtypes)(*arrays)
        return list(results), [y.dtype.name for y in results]
    declared = trace(samples, shapes, dtypes)
    names = [str(y.dtype) for y in declared.outputs]
    return evaluate(declared.inputs, declared.outputs, arrays), names


def outcomes(cases, compiled=True):
    """Yields each case with "agrees", "rounded", "refused" or "wrong", and why."""
    for start in range(0, len(cases), SAMPLES_PER_KERNEL):
        batch = cases[start : start + SAMPLES_PER_KERNEL]
        try:
            results, dtypes = _run(batch, compiled)
        except opkiln.Error as error:
            if len(batch) == 1:
                yield batch[0], "refused", str(error)
                continue
            for half in (batch[: len(batch) // 2], batch[len(batch) // 2 :]):
                yield from outcomes(half, compiled)
            continue
        for case in batch:
            count = len(results) if case is batch[-1] else len(case.expected)
            fault = case.fault(results[:count], dtypes[:count])
            kind = "rounded" if fault and case.is_only_rounded(results[:count]) else "wrong"
            results, dtypes = results[count:], dtypes[count:]
            yield case, kind if fault else "agrees", fault


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--evaluate", action="store_true")
    parser.add_argument("names", nargs="*")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    samples, agreeing = collections.Counter(), []
    for name in options.names or operators():
        op = operators()[name]
        found = list(outcomes([Case(op, s) for s in samples_of(op)], not options.evaluate))
        counts = collections.Counter(outcome for _, outcome, _ in found)
        samples += counts
        agreeing += [op.name] if counts["agrees"] and not counts["wrong"] else []
        print(f"{name}: {dict(counts)}", flush=True)
        notes = {why[:60]: (case, kind, why) for case, kind, why in found if why}
        for case, kind, why in list(notes.values())[:3]:
            print(f"    {kind}: {why[:230]}\n      {case.text[:230]}")
    print(
        f"{len(set(agreeing))} operators agree ({len(agreeing)} with their variants); of their "
        f"samples {samples['agrees']} agree, {samples['rounded']} differ by rounding alone, "
        f"{samples['refused']} are refused and "
        f"{samples['wrong']} are wrong"
    )
    return int(samples["wrong"] > 0)


if __name__ == "__main__":
    raise SystemExit(main())
