"""Verify every case of this bundle on a GPU, then time its rows. Needs NumPy and PyTorch."""

import argparse
import ctypes
import functools
import importlib
import io
import json
import statistics
import sys
import tempfile
import zipfile
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

FORMAT = 1

Entry = dict[str, Any]
Call = Callable[[], Sequence[torch.Tensor]]

# The error allowed in a row, as a part of an element's size plus the typical size in its array.
_TOLERANCES = {torch.float16: 4e-3, torch.float32: 1e-4}
# The part of the elements that may lie across a discontinuity from the float64 reference.
_KINKED = 1e-3
_ROUNDS = 5


class Runner:
    """Runs a bundle's entries on the default stream, which PyTorch's work also uses."""

    def __init__(self, archive: zipfile.ZipFile, options: argparse.Namespace) -> None:
        self.archive, self.options, self.device = archive, options, options.device
        self.driver = ctypes.CDLL("libcuda.so.1")
        with tempfile.TemporaryDirectory() as folder:
            self.library = ctypes.CDLL(archive.extract("kernels.so", folder))

    def kernel(self, entry: Entry, inputs: Sequence[torch.Tensor]) -> Call:
        outputs = [
            torch.empty(shape, dtype=getattr(torch, dtype), device=self.device)
            for shape, dtype in entry["outputs"]
        ]
        for output in outputs:
            output.view(-1).view(torch.uint8).fill_(0xFF)  # NaN, to show what is not written
        arguments = [
            *(ctypes.c_void_p(tensor.data_ptr()) for tensor in (*inputs, *outputs)),
            *map(ctypes.c_int64, entry["dimensions"]),
        ]
        function, explain = (self.library[entry["function"] + end] for end in ("", "_error"))
        explain.restype = ctypes.c_char_p

        def call() -> Sequence[torch.Tensor]:
            if code := function(*arguments, None):
                raise RuntimeError(explain(code).decode())
            return outputs

        return call

    def verify(self, case: Entry) -> Entry:
        stored = np.load(io.BytesIO(self.archive.read(f"{case['function']}.npz")))
        inputs = [
            torch.from_numpy(stored[f"input{i}"]).to(self.device, copy=True)
            for i in range(len(case["inputs"]))
        ]
        wrong = 0
        for i, output in enumerate(self.kernel(case, inputs)()):
            actual, expected = output.cpu().double().numpy(), stored[f"expected{i}"]
            with np.errstate(invalid="ignore"):
                is_close = np.abs(actual - expected) <= stored[f"allowed{i}"]
            is_same = (actual == expected) | (np.isnan(actual) & np.isnan(expected))
            wrong += int(np.count_nonzero(~(is_close | is_same)))
        return {"status": "failed" if wrong else "passed", "wrong_elements": wrong}

    def measure(self, row: Entry) -> Entry:
        torch.manual_seed(0)
        inputs = [
            self._random(shape, dtype, row["ranges"].get(str(i)))
            for i, (shape, dtype) in enumerate(row["inputs"])
        ]
        ours, forms = self.kernel(row, inputs), importlib.import_module("torch_forms")
        form = functools.partial(getattr(forms, row["op"]), **row["attrs"])
        count = len(inputs) - row["heads"]
        outputs, result = ours(), dict[str, Any](status="unchecked")
        size = sum(tensor.nbytes for tensor in (*inputs, *outputs))
        source = torch.zeros(size // 2, dtype=torch.uint8, device=self.device)
        seconds = {
            "opkiln": self._seconds(ours),
            "copy": self._seconds(functools.partial(torch.empty_like(source).copy_, source)),
        }

        def check() -> None:
            exact = getattr(forms, f"{row['op']}_reference", None) or getattr(forms, row["op"])
            wide = [t.double() if t.is_floating_point() else t for t in inputs]
            expected = forms.step(functools.partial(exact, **row["attrs"]), wide, count)()
            agree = all(_agrees(row, *pair) for pair in zip(outputs, expected, strict=True))
            result["status"] = "passed" if agree else "failed"

        def eager() -> None:
            seconds["torch"] = self._seconds(forms.step(form, inputs, count))

        def compiled() -> None:
            torch.compiler.reset()
            step = forms.step(torch.compile(form, dynamic=False), inputs, count)
            seconds["torch.compile"] = self._seconds(step)

        peers = [eager, compiled] if self.options.compile else [eager]
        for part in [check, *peers] if row["peers"] else [check]:
            try:
                part()
            except Exception as error:  # PyTorch may lack the memory or a compiler
                result[f"{part.__name__}_error"] = str(error)[:300]
        return {**result, "group": row["group"], "bytes": size, "seconds": seconds}

    def _random(self, shape: list[int], dtype: str, limits: list[float] | None) -> torch.Tensor:
        values = torch.empty(shape, device=self.device)
        return (values.uniform_(*limits) if limits else values.normal_()).to(getattr(torch, dtype))

    def _seconds(self, call: Callable[[], Any]) -> float:
        """Return the median time of one call, measured between two CUDA events."""
        start, end, milliseconds, times = ctypes.c_void_p(), ctypes.c_void_p(), ctypes.c_float(), []
        call()
        for event in (start, end):
            self._driver("cuEventCreate", ctypes.byref(event), 0)
        for _ in range(_ROUNDS):
            self._driver("cuEventRecord", start, None)
            for _ in range(self.options.repeat):
                call()
            self._driver("cuEventRecord", end, None)
            self._driver("cuEventSynchronize", end)
            self._driver("cuEventElapsedTime", ctypes.byref(milliseconds), start, end)
            times.append(milliseconds.value / 1000 / self.options.repeat)
        for event in (start, end):
            self._driver("cuEventDestroy_v2", event)
        return statistics.median(times)

    def _driver(self, name: str, *arguments: Any) -> None:
        if code := self.driver[name](*arguments):
            raise RuntimeError(f"{name} returned {code}")


def _agrees(row: Entry, actual: torch.Tensor, expected: torch.Tensor) -> bool:
    part, expected = _TOLERANCES.get(actual.dtype, 0.0), expected.double()
    size = expected.abs() + expected.square().mean().sqrt()
    is_close = (actual - expected).abs() <= part * size
    return int((~is_close).sum()) <= (_KINKED * expected.numel() if row["kinks"] else 0)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", default="results.json", help="where to write the results")
    parser.add_argument("--repeat", type=int, default=20, help="calls in each timed round")
    parser.add_argument("--compile", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--device", default="cuda", help="cpu suits only a stand-in for the driver")
    options = parser.parse_args()
    if options.repeat < 1:
        parser.error("--repeat must be at least 1")
    if options.device != "cpu" and not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU; this needs one, its driver, and PyTorch built for CUDA")
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = False  # opkiln's float32 is not rounded either
    archive = zipfile.ZipFile(sys.argv[0])
    manifest, runner = json.loads(archive.read("manifest.json")), Runner(archive, options)
    card = "none" if options.device == "cpu" else torch.cuda.get_device_name()
    report: Entry = {"format": FORMAT, "gpu": card, "torch": torch.__version__}
    report |= {"cases": [], "rows": []}
    for kind, run in (("cases", runner.verify), ("rows", runner.measure)):
        for entry in manifest[kind]:
            try:
                result = run(entry)
            except RuntimeError as error:
                result = {"status": "error", "message": str(error)}
            report[kind].append({"name": entry["name"], **result})
            times = (f"{who} {1e6 * s:.1f} us" for who, s in result.get("seconds", {}).items())
            print(entry["name"], result["status"], *times, sep="  ", flush=True)
            with open(options.json, "w") as file:  # so that a run cut short leaves its results
                json.dump(report, file, indent=2)
    return any(r["status"] in ("failed", "error") for r in report["cases"] + report["rows"])


if __name__ == "__main__":
    sys.exit(main())
