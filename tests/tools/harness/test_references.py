"""The NumPy references against PyTorch, on the samples of the operators' records."""

import pytest
import torch
from numpy.testing import assert_allclose

from opkiln.tools.harness.references import REFERENCES
from opkiln.tools.measure.comparison import as_tuple
from tests.dsl.operators import oracles
from tests.dsl.operators.records import RECORDS

SAMPLES = [
    pytest.param(record, sample, id=f"{record.name}-{sample}")
    for record in RECORDS
    if (record.name, "forward") in REFERENCES
    for sample in record.samples
]
ARRANGE = {
    "NCHW": lambda image: image,
    "NHWC": lambda image: image.movedim(1, -1),
    "NC1HWC0": lambda image: oracles.to_blocks(image, 1 + (image.shape[1] % 2 == 0)),
}


@pytest.mark.parametrize(("record", "sample"), SAMPLES)
def test_reference(record, sample):
    generator = torch.Generator().manual_seed(0)
    tensors = [torch.randint(-2, 3, shape, generator=generator).double() for shape in sample.shapes]
    if record.prepare:
        tensors = list(
            map(torch.tensor, record.prepare(*(t.numpy() for t in tensors), **sample.attrs))
        )
    expected = list(
        as_tuple(record.reference(tensors[0].requires_grad_(), *tensors[1:], **sample.attrs))
    )
    is_pool = (record.name, "train") in REFERENCES
    if is_pool:
        tensors.append(torch.randn(expected[0].shape, generator=generator).double())
        expected += torch.autograd.grad(expected[0], tensors[0], tensors[1])
    for layout, arrange in ARRANGE.items() if record.layouts else [(None, ARRANGE["NCHW"])]:
        images = 2 if is_pool or layout == "NHWC" else 1
        arrays = [(arrange(t) if i < images else t).detach().numpy() for i, t in enumerate(tensors)]
        attrs = sample.attrs | ({"layout": layout} if layout else {})
        results = as_tuple(REFERENCES[record.name, "forward"](*arrays, **attrs))
        for result, tensor in zip(results, expected, strict=True):
            assert_allclose(result, arrange(tensor).detach().numpy(), atol=1e-13)
