"""ResNet-18 as one kernel, with the pretrained weights of timm/resnet18.a1_in1k.

    python examples/resnet18.py              # compare its logits with PyTorch's, run it from C
    python examples/resnet18.py --time       # also time it beside PyTorch and ONNX Runtime

It needs `opkiln[examples]`, a C compiler, and for the last column of times `opkiln[onnx]`.
"""

import argparse
import importlib.util
import io
import statistics
import subprocess
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from sklearn.datasets import load_sample_images
from torch.nn import functional
from tvm import te

import opkiln
from opkiln import ops

MODEL = "timm/resnet18.a1_in1k"
BLOCKS = [f"layer{stage}.{block}" for stage in (1, 2, 3, 4) for block in (0, 1)]
TOLERANCE = 1e-3


def downsamples(block: str) -> bool:
    return block.endswith(".0") and block != "layer1.0"


def convolutions() -> Iterator[tuple[str, str]]:
    """Each convolution's name and its batch norm's, in the order in which they run."""
    yield "conv1", "bn1"
    for block in BLOCKS:
        yield from ((f"{block}.conv{i}", f"{block}.bn{i}") for i in (1, 2))
        if downsamples(block):
            yield f"{block}.downsample.0", f"{block}.downsample.1"


def folded_parameters(state: dict[str, np.ndarray]) -> list[np.ndarray]:
    """A weight and a bias for each layer, with the batch norms folded in."""
    parameters = []
    for conv, norm in convolutions():
        scale = state[f"{norm}.weight"] / np.sqrt(state[f"{norm}.running_var"] + 1e-5)
        bias = state[f"{norm}.bias"] - state[f"{norm}.running_mean"] * scale
        parameters += [state[f"{conv}.weight"] * scale[:, None, None, None], bias]
    return [*parameters, state["fc.weight"].T, state["fc.bias"]]


def resnet18(x: te.Tensor, *parameters: te.Tensor) -> te.Tensor:
    layers = zip(parameters[::2], parameters[1::2], strict=True)

    def conv(x: te.Tensor, stride: int = 1) -> te.Tensor:
        weight, bias = next(layers)
        return ops.conv2d(x, weight, bias, stride=stride, padding=int(weight.shape[2]) // 2)

    def relu(*terms: te.Tensor) -> te.Tensor:
        return te.compute(terms[0].shape, lambda *i: te.max(sum(t(*i) for t in terms), 0.0))

    x = ops.max_pool2d(relu(conv(x, 2)), 3, 2, 1)
    for block in BLOCKS:
        y = conv(relu(conv(x, 2 if downsamples(block) else 1)))
        x = relu(y, conv(x, 2) if downsamples(block) else x)
    weight, bias = next(layers)
    scores = ops.matmul(ops.mean(x, axis=(2, 3)), weight)
    return te.compute(scores.shape, lambda n, k: scores[n, k] + bias[k])


class TorchResNet(torch.nn.Module):
    """The same network in PyTorch. `fold` folds its batch norms, as one would to deploy it."""

    def __init__(self, state: dict[str, np.ndarray], fold: bool) -> None:
        super().__init__()
        self.layers = torch.nn.ModuleList()
        for conv_name, norm_name in convolutions():
            filters, channels, size, _ = state[f"{conv_name}.weight"].shape
            stride = 2 if filters != channels else 1
            conv = torch.nn.Conv2d(channels, filters, size, stride, size // 2, bias=False)
            pair = (
                _loaded(conv, state, conv_name),
                _loaded(torch.nn.BatchNorm2d(filters), state, norm_name),
            )
            self.layers.append(
                torch.nn.utils.fuse_conv_bn_eval(*pair) if fold else torch.nn.Sequential(*pair)
            )
        self.fc = _loaded(torch.nn.Linear(512, 1000), state, "fc")

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        layers = iter(self.layers)
        x = functional.max_pool2d(next(layers)(x).relu(), 3, 2, 1)
        for block in BLOCKS:
            y = next(layers)(x).relu()
            y = next(layers)(y)
            x = (y + (next(layers)(x) if downsamples(block) else x)).relu()
        return self.fc(x.mean((2, 3)))


def _loaded(module: Any, state: dict[str, np.ndarray], name: str) -> Any:
    module.load_state_dict(
        {key: torch.tensor(state[f"{name}.{key}"]) for key in module.state_dict()}
    )
    return module.eval().requires_grad_(False)


def photographs(count: int) -> np.ndarray:
    """Crops of scikit-learn's two sample photographs, normalised as ImageNet's are."""
    images = load_sample_images().images
    crops = [images[i % 2][100:324, 150 + 20 * i : 374 + 20 * i] for i in range(count)]
    pixels = (np.stack(crops) / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    return np.ascontiguousarray(pixels.transpose(0, 3, 1, 2), "float32")


def run_from_c(kernel: opkiln.Kernel, images: np.ndarray) -> np.ndarray:
    with tempfile.TemporaryDirectory() as folder:
        kernel.export(Path(folder, "libresnet18.so"))
        source, program = Path(__file__).with_suffix(".c"), Path(folder, "classify")
        flags = [f"-I{folder}", f"-L{folder}", f"-Wl,-rpath,{folder}", "-lresnet18"]
        subprocess.run(["cc", source, "-o", program, *flags], check=True)
        done = subprocess.run([program], input=images.tobytes(), stdout=subprocess.PIPE, check=True)
    return np.frombuffer(done.stdout, "float32").reshape(len(images), -1)


def peers(state: dict[str, np.ndarray], images: np.ndarray) -> dict[str, Callable[[], Any]]:
    x, model = torch.from_numpy(images), TorchResNet(state, fold=True)
    last = TorchResNet(state, fold=True).to(memory_format=torch.channels_last)
    compiled = torch.compile(
        TorchResNet(state, fold=True), dynamic=False, options={"freezing": True}
    )
    sides = {
        "PyTorch": lambda: model(x),
        "PyTorch, channels last": lambda: last(x.contiguous(memory_format=torch.channels_last)),
        "torch.compile": lambda: compiled(x),
    }
    if importlib.util.find_spec("onnxruntime"):
        import onnxruntime

        exported, options = io.BytesIO(), onnxruntime.SessionOptions()
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(model, (x,), exported, input_names=["x"], dynamo=False)
        options.intra_op_num_threads = torch.get_num_threads()
        session = onnxruntime.InferenceSession(exported.getvalue(), options)
        sides["ONNX Runtime"] = lambda: session.run(None, {"x": images})
    return sides


def median_milliseconds(sides: dict[str, Callable[[], Any]]) -> dict[str, float]:
    """The sides take turns, each warming up while the last one's threads stop spinning."""
    times: dict[str, list[float]] = {name: [] for name in sides}
    for _ in range(5):
        for name, run in sides.items():
            warm_at = time.perf_counter() + 0.3
            while time.perf_counter() < warm_at:
                run()
            for _ in range(5):
                start = time.perf_counter()
                run()
                times[name].append(1e3 * (time.perf_counter() - start))
    return {name: statistics.median(each) for name, each in times.items()}


def compare(state: dict[str, np.ndarray], batch: int, is_timed: bool) -> None:
    images, parameters = photographs(batch), folded_parameters(state)
    start = time.perf_counter()
    kernel = opkiln.build(
        resnet18,
        [images.shape, *(p.shape for p in parameters)],
        constants=dict(enumerate(parameters, start=1)),
    )
    print(f"batch {batch}: built in {time.perf_counter() - start:.1f} s")
    logits, expected = (
        kernel(images),
        TorchResNet(state, fold=False)(torch.from_numpy(images)).numpy(),
    )
    best, expected_best = (np.argsort(-scores)[:, :5] for scores in (logits, expected))
    print(f"  logits within {abs(logits - expected).max():.1e} of PyTorch's; top five {best[0]}")
    np.testing.assert_allclose(logits, expected, rtol=0, atol=TOLERANCE)
    np.testing.assert_array_equal(best, expected_best)
    if batch == 1:
        np.testing.assert_array_equal(run_from_c(kernel, images), logits)
        print("  the C program gives the same logits")
    if is_timed:
        with torch.no_grad():
            times = median_milliseconds({"opkiln": lambda: kernel(images), **peers(state, images)})
        for name, milliseconds in times.items():
            print(f"  {name:24}{milliseconds:8.1f} ms {milliseconds / times['opkiln']:6.2f}x")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--batch", type=int, nargs="+", default=[1, 8])
    parser.add_argument("--time", action="store_true")
    arguments = parser.parse_args()
    state = load_file(hf_hub_download(MODEL, "model.safetensors"))
    for batch in arguments.batch:
        compare(state, batch, arguments.time)


if __name__ == "__main__":
    main()
