"""Small PyTorch models of the kinds that people export."""

import torch
import torch.nn.functional as F
from torch import nn


class Convolutional(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.norm = nn.Conv2d(3, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8)
        self.depthwise, self.head = nn.Conv2d(8, 8, 3, groups=8), nn.Linear(8, 5)
        for tensor in (self.norm.running_var, self.norm.running_mean, *self.norm.parameters()):
            tensor.data.uniform_(0.5, 1.5)

    def forward(self, x):
        x = F.max_pool2d(F.relu(self.norm(self.stem(x)), inplace=True), 2)
        x = x + self.depthwise(F.pad(x, (1, 1, 1, 1), "reflect"))
        x = F.interpolate(x, scale_factor=2, mode="bilinear")
        return self.head(x.mean((2, 3)).view(x.size(0), -1))


class Decoder(nn.Module):
    """One causal layer, with its cache among the inputs and the outputs."""

    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(20, 16), nn.Embedding(32, 16)
        self.norm, self.mix = nn.LayerNorm(16), nn.Linear(16, 48)

    def forward(self, ids, keys, values):
        (batch, length), past = ids.shape, keys.size(2)
        places = torch.arange(past, past + length)
        x = self.norm(self.words(ids) + self.places(places))
        q, k, v = (t.view(batch, length, 2, 8).transpose(1, 2) for t in self.mix(x).split(16, -1))
        keys, values = torch.cat([keys, k], 2), torch.cat([values, v], 2)
        mask = torch.arange(past + length)[None] <= places[:, None]
        scores = (q @ keys.transpose(2, 3) / 8**0.5).masked_fill(~mask, -torch.inf)
        y = (scores.softmax(-1) @ values).transpose(1, 2).reshape(batch, length, -1)
        return F.gelu(x + y), keys, values


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(4, 6, bidirectional=True, batch_first=True)
        self.gru = nn.GRU(12, 5, batch_first=True)

    def forward(self, x):
        y, (_, memory) = self.lstm(x)
        return self.gru(y)[0], memory


def _tokens(batch, length, past):
    return torch.randint(20, (batch, length)), *torch.randn(2, batch, 2, past, 8).unbind()


# Each with its run-time axes, and inputs of several sizes.
def case(name):
    torch.manual_seed(0)
    if name == "convolutional":
        sizes = [(2, 3, 8, 8), (1, 3, 8, 8)]
        return Convolutional().eval(), {0: ("n", *[None] * 3)}, [(torch.randn(s),) for s in sizes]
    if name == "recurrent":
        sizes = [(2, 5, 4), (3, 1, 4)]
        return Recurrent().eval(), {0: ("n", "t", None)}, [(torch.randn(s),) for s in sizes]
    dynamic = {0: ("n", "t")} | dict.fromkeys((1, 2), ("n", None, "past", None))
    return Decoder().eval(), dynamic, [_tokens(2, 3, 4), _tokens(1, 1, 7), _tokens(1, 5, 0)]


def outputs(module, inputs):
    with torch.no_grad():
        result = module(*inputs)
    return result if isinstance(result, tuple) else (result,)
