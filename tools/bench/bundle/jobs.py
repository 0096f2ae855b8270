"""The jobs of a bundle's run, which a child process does on the GPU."""

import functools
import statistics
from collections.abc import Callable, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from opkiln.targets.cuda import driver
from opkiln.tools.bench import attention_forms, torch_forms
from opkiln.tools.bench.bundle import paths
from opkiln.tools.measure.gpu_timing import event_times
from opkiln.tools.runtime.caller import results_of
from opkiln.tools.runtime.kernel import Kernel
from opkiln.tools.runtime.load import load
from opkiln.tools.runtime.torch_tensors import TorchOnGpu

Entry = dict[str, Any]
Tensors = Sequence[torch.Tensor]

_PASSED = {"status": "passed"}
# The part of the elements that may lie across a discontinuity from the float64 reference.
_KINKED = 1e-3


class Jobs:
    """Each public method is a job. It keeps the data of one row between that row's jobs."""

    def __init__(self, folder: Path, device: str, repeat: int) -> None:
        self._folder, self._repeat = folder, repeat
        self._device = torch.device("cuda", torch.device(device).index or 0)
        self._name, self._kept = "", dict[str, Tensors]()
        torch.cuda.set_device(self._device)
        torch.set_default_device(self._device)  # for the tensors that a form makes
        torch.backends.cudnn.benchmark = True
        torch.backends.cudnn.allow_tf32 = False  # opkiln's float32 is not rounded either

    def __call__(self, job: tuple[Any, ...]) -> Entry:
        return getattr(self, job[0])(*job[1:])

    def describe(self) -> Entry:
        gpu = driver.gpu(self._device.index)
        card = {"gpu": torch.cuda.get_device_name(self._device), "torch": str(torch.__version__)}
        return card | {"level": int(gpu.architecture[3:]), "multiprocessors": gpu.multiprocessors}

    def path(self, library: str, name: str) -> Entry:
        return paths.follow(name, self._folder / library, self._device)

    def verify(self, case: Entry) -> Entry:
        stored, inputs, wrong = np.load(self._folder / case["arrays"]), [], 0
        for i, (shape, dtype) in enumerate(case["inputs"]):
            bits = torch.from_numpy(stored[f"input{i}"])
            values = (
                bits.view(getattr(torch, dtype)) if len(bits) else bits.to(getattr(torch, dtype))
            )
            inputs.append(values.view(shape).to(self._device))
        for i, output in enumerate(self._poisoned_call(self._kernel(case, 0), inputs)):
            actual, expected = output.to("cpu").double().numpy(), stored[f"expected{i}"]
            with np.errstate(invalid="ignore"):
                is_close = np.abs(actual - expected) <= stored[f"allowed{i}"]
            is_same = (actual == expected) | (np.isnan(actual) & np.isnan(expected))
            wrong += int(np.count_nonzero(~(is_close | is_same)))
        return _verdict(wrong)

    def expect(self, row: Entry) -> Entry:
        self._expected(row)
        return _PASSED

    def check(self, row: Entry, number: int, has_reference: bool) -> Entry:
        outputs = self._poisoned_call(self._kernel(row, number), self._inputs(row))
        torch.cuda.synchronize()  # so that a fault is this job's
        pairs = zip(outputs, self._expected(row), strict=True) if has_reference else ()
        return _verdict(sum(_count_wrong(row, *pair) for pair in pairs))

    def time(self, row: Entry, numbers: Sequence[int]) -> Entry:
        inputs, kernels = self._inputs(row), [self._kernel(row, number) for number in numbers]
        size = sum(t.nbytes for t in (*inputs, *self._poisoned_call(kernels[0], inputs)))
        source, copy = (self._empty((size // 2,), "uint8") for _ in range(2))
        calls = [functools.partial(kernel, *inputs) for kernel in kernels]
        *own, copying = self._seconds([*calls, functools.partial(copy.copy_, source)])
        return _PASSED | {"configs": own, "bytes": size, "seconds": {"copy": copying}}

    def peer(self, row: Entry, name: str) -> Entry:
        form = _form(row)
        if name == "sdpa":
            form = attention_forms.fused_attention([s for s, _ in row["inputs"]], **row["attrs"])
        if name == "torch.compile":
            torch.compiler.reset()
            form = torch.compile(form, dynamic=False)
        step = torch_forms.step(form, _as_peers_take(row, self._inputs(row)), row["count"])
        return _PASSED | {"seconds": {name: self._seconds([step])[0]}}

    def _kernel(self, entry: Entry, number: int) -> Kernel:
        return load(self._folder / entry["library"], entry["functions"][number])

    def _empty(self, shape: Sequence[int], dtype: str) -> torch.Tensor:
        return torch.empty(shape, dtype=getattr(torch, dtype), device=self._device)

    def _poisoned_call(self, kernel: Kernel, inputs: Tensors) -> Tensors:
        outputs = [
            self._empty(*each) for each in results_of(kernel, tuple(t.shape for t in inputs))
        ]
        for output in outputs:
            output.view(-1).view(torch.uint8).fill_(0xFF)  # NaN, to show what is not written
        kernel(*inputs, out=outputs)
        return outputs

    def _inputs(self, row: Entry) -> Tensors:
        if row["name"] != self._name:
            self._kept.clear()
            torch.manual_seed(0)
            inputs = []
            for i, (shape, dtype) in enumerate(row["inputs"]):
                values, limits = self._empty(shape, "float32"), row["ranges"].get(str(i))
                values = values.uniform_(*limits) if limits else values.normal_()
                inputs.append(self._empty(shape, dtype).copy_(values))
            self._name, self._kept["inputs"] = row["name"], inputs
        return self._kept["inputs"]

    def _expected(self, row: Entry) -> Tensors:
        inputs = self._inputs(row)
        if "expected" not in self._kept:
            wide = [t.double() if t.is_floating_point() else t for t in inputs]
            form = _form(row, for_reference=True)
            try:
                results = torch_forms.step(form, wide, row["count"])()
            except RuntimeError:  # PyTorch multiplies integers only on the host
                with torch.device("cpu"):
                    results = torch_forms.step(form, [t.to("cpu") for t in wide], row["count"])()
            self._kept["expected"] = [t.to(self._device) for t in results]
        return self._kept["expected"]

    def _seconds(self, calls: Sequence[Callable[[], Any]]) -> list[float]:
        times = event_times(calls, TorchOnGpu(self._device).queue, 0, self._repeat)
        return list(map(statistics.median, times))


def _form(row: Entry, *, for_reference: bool = False) -> Callable[..., Any]:
    fields: Any = SimpleNamespace(**row)
    return torch_forms.form_of(fields, for_reference=for_reference)


def _as_peers_take(row: Entry, tensors: Tensors) -> Tensors:
    """Give the heads the first input's type. opkiln widens a half type by a Python float."""
    inputs, heads = tensors[: row["count"]], tensors[row["count"] :]
    is_half = inputs[0].dtype in (torch.float16, torch.bfloat16)
    return [*inputs, *(head.to(inputs[0].dtype) if is_half else head for head in heads)]


def _count_wrong(row: Entry, actual: torch.Tensor, expected: torch.Tensor) -> int:
    part, expected = row["tolerance"] * actual.is_floating_point(), expected.double()
    size = expected.abs() + expected.square().mean().sqrt()
    wrong = int((~((actual - expected).abs() <= part * size)).sum())
    return 0 if row["kinks"] and wrong <= _KINKED * expected.numel() else wrong


def _verdict(wrong: int) -> Entry:
    return {"status": "failed", "message": f"{wrong} elements are wrong"} if wrong else _PASSED
