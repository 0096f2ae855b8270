"""The benchmark's models: `transformers`' architectures, with random weights."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers

_LENGTH = 128  # tokens in a text, and in a decoder's cache


@dataclass(frozen=True)
class Model:
    module: Any  # takes tensors, and returns a tuple of them
    inputs: tuple[Any, ...]
    dynamic: dict[int, tuple[str | None, ...]]  # the axes that may be run-time dimensions

    def write_onnx(self, path: Path) -> None:
        """Export the model with its run-time dimensions. Its weights go to a file beside it."""
        examples, axes = [], []
        for position, x in enumerate(self.inputs):
            examples.append(torch.cat([x, x]))  # the exporter takes a size of 1 to be fixed
            axes.append({axis: name for axis, name in enumerate(self.dynamic[position]) if name})
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(
                self.module, tuple(examples), path, dynamic_shapes=(tuple(axes),), verbose=False
            )


class _Plain(torch.nn.Module):
    def __init__(self, inner: Any, call: Callable[..., tuple[Any, ...]]) -> None:
        super().__init__()
        self.inner, self.call = inner, call
        for layer in inner.modules():
            if isinstance(layer, torch.nn.BatchNorm2d):
                layer.momentum = 1.0  # so that one batch gives it statistics
        for parameter in inner.parameters():
            if parameter.ndim == 1:  # an exporter would merge the equal biases of a new model
                parameter.data += 0.02 * torch.randn_like(parameter)

    def forward(self, *tensors: Any) -> tuple[Any, ...]:
        return self.call(self.inner, *tensors)


def _classifier(inner: Any) -> Model:
    module, image = _Plain(inner, lambda m, x: (m(x).logits,)), torch.randn(1, 3, 224, 224)
    with torch.no_grad():
        module.train()(torch.randn(2, 3, 224, 224))
    return Model(module.eval(), (image,), {0: ("batch", None, None, None)})


def _encoder(inner: Any) -> Model:
    module = _Plain(inner, lambda m, ids, mask: (m(ids, attention_mask=mask).last_hidden_state,))
    ids = torch.randint(30_000, (1, _LENGTH))
    axes = dict.fromkeys((0, 1), ("batch", "length"))
    return Model(module.eval(), (ids, torch.ones_like(ids)), {**axes})


def _decode(inner: Any, ids: Any, *past: Any) -> tuple[Any, ...]:
    cache = transformers.DynamicCache(config=inner.config)
    for layer, (keys, values) in enumerate(zip(past[::2], past[1::2], strict=True)):
        cache.update(keys, values, layer)
    logits = inner(ids, past_key_values=cache, use_cache=True).logits
    return logits, *(tensor for layer in cache.layers for tensor in (layer.keys, layer.values))


def _decoder(*, has_cache: bool) -> Model:
    module = _Plain(transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=6)), _decode)
    if not has_cache:
        ids = torch.randint(50_000, (1, _LENGTH))
        return Model(module.eval(), (ids,), {0: ("batch", "length")})
    past = [torch.randn(1, 12, _LENGTH, 64) for _ in range(12)]
    axes = dict.fromkeys(range(1, 13), ("batch", None, "past", None))
    return Model(
        module.eval(), (torch.randint(50_000, (1, 1)), *past), {0: ("batch", None), **axes}
    )


def _minilm() -> Model:
    config = transformers.BertConfig(
        hidden_size=384, num_hidden_layers=6, num_attention_heads=12, intermediate_size=1536
    )
    return _encoder(transformers.BertModel(config, add_pooling_layer=False))


def _images(kind: str) -> Callable[[], Model]:
    def make() -> Model:
        config = getattr(transformers, f"{kind}Config")(num_labels=1000)
        return _classifier(getattr(transformers, f"{kind}ForImageClassification")(config))

    return make


MODELS: dict[str, Callable[[], Model]] = {
    "resnet50": _images("ResNet"),
    "mobilenetv2": _images("MobileNetV2"),
    "vit": _images("ViT"),
    "distilbert": lambda: _encoder(transformers.DistilBertModel(transformers.DistilBertConfig())),
    "minilm": _minilm,
    "gpt2-prompt": lambda: _decoder(has_cache=False),
    "gpt2-token": lambda: _decoder(has_cache=True),
}


def make(name: str) -> Model:
    torch.manual_seed(0)
    return MODELS[name]()
