"""Modules written as model code usually is, with no thought for opkiln."""

import math

import torch
import torch.nn.functional as F
from torch import nn

WIDTH, HEADS, CLASSES = 16, 4, 11


class RMSNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.randn(WIDTH)), 1e-6

    def forward(self, x):
        dtype = x.dtype
        x = x.to(torch.float32)
        x = x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.eps)
        return self.weight * x.to(dtype)


class ResponseNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.gamma = nn.Parameter(torch.randn(1, 1, WIDTH))
        self.norm = nn.LayerNorm(WIDTH)

    def forward(self, x):
        energy = torch.norm(x, p=2, dim=1, keepdim=True)
        share = energy / (energy.mean(dim=-1, keepdim=True) + 1e-6)
        spread = x.std(-1, unbiased=False, keepdim=True)
        return self.norm(self.gamma * (x * share) + x / spread)


class Rotary(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("rates", 1.0 / 100 ** (torch.arange(0, WIDTH, 2).float() / WIDTH))

    @torch.no_grad()
    def angles(self, x):
        positions = torch.arange(x.shape[1], device=x.device).type_as(self.rates)
        angles = torch.einsum("i,j->ij", positions, self.rates)
        return torch.cat((angles, angles), dim=-1)

    def forward(self, x):
        angles = self.angles(x)
        first, second = x[..., : x.shape[-1] // 2], x[..., x.shape[-1] // 2 :]
        return x * angles.cos() + torch.cat((-second, first), dim=-1) * angles.sin()


class InterleavedRotary(nn.Module):
    def forward(self, x):
        length, width = x.size(1), x.size(2)
        rates = torch.exp(torch.arange(0, width, 2, dtype=x.dtype) * (-math.log(100.0) / width))
        angles = torch.outer(torch.arange(length, dtype=torch.float32), rates)
        even, odd = x.float().reshape(*x.shape[:-1], -1, 2).unbind(-1)
        cos, sin = angles.cos()[None], angles.sin()[None]
        turned = torch.stack([even * cos - odd * sin, even * sin + odd * cos], -1)
        return turned.flatten(2).type_as(x)


class GatedMLP(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 48, bias=False), nn.Linear(24, WIDTH)
        self.drop = nn.Dropout(0.1)

    def forward(self, x):
        gate, value = self.up(x).chunk(2, dim=-1)
        y = self.drop(self.down(F.silu(gate) * value))
        y += x
        return y


class CausalAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.register_buffer("mask", torch.tril(torch.ones(32, 32)).view(1, 1, 32, 32))

    def forward(self, x):
        b, t, c = x.size()
        q, k, v = (
            part.view(b, t, HEADS, c // HEADS).transpose(1, 2)
            for part in self.qkv(x).split(WIDTH, dim=2)
        )
        scores = (q @ k.transpose(-2, -1)) * (1.0 / math.sqrt(k.size(-1)))
        scores = scores.masked_fill(self.mask[:, :, :t, :t] == 0, float("-inf"))
        y = F.softmax(scores, dim=-1) @ v
        return self.out(y.transpose(1, 2).contiguous().view(b, t, c))


class WindowedAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)

    def forward(self, x):
        b, n, c = x.shape
        qkv = self.qkv(x).reshape(b, n, 3, HEADS, -1).permute(2, 0, 3, 1, 4)
        q, k, v = qkv[0], qkv[1], qkv[2]
        assert q.shape == k.shape
        positions = torch.arange(n, device=x.device)
        distance = positions[:, None] - positions[None, :]
        slopes = torch.tensor([2.0**-h for h in range(HEADS)]).view(-1, 1, 1)
        scores = q @ k.mT * q.shape[-1] ** -0.5 - slopes * distance.abs()
        is_hidden = torch.ones(n, n, dtype=torch.bool).triu(1) | (distance > 3)
        scores.masked_fill_(is_hidden, torch.finfo(scores.dtype).min)
        weights = torch.softmax(scores, dim=-1, dtype=torch.float32).to(q.dtype)
        return (weights @ v).transpose(1, 2).reshape(b, n, c)


class GroupedAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.kv, self.norm = nn.Linear(WIDTH, WIDTH), nn.RMSNorm(4)

    def forward(self, x):
        b, t, _ = x.shape
        q = self.norm(x.view(*x.size()[:-1], HEADS, 4)).transpose(1, 2)
        k, v = self.kv(x).view(b, t, 2, 2, 4).permute(2, 0, 3, 1, 4)
        k = k[:, :, None, :, :].expand(b, 2, 2, t, 4).reshape(b, HEADS, t, 4)
        y = F.scaled_dot_product_attention(q, k, v.repeat_interleave(2, dim=1), is_causal=True)
        return y.transpose(1, 2).flatten(2)


class Router(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate = nn.Linear(WIDTH, 3)
        self.experts = nn.Parameter(torch.randn(3, WIDTH, WIDTH) / 4)

    def forward(self, x):
        tokens = x.view(-1, x.size(-1))
        weight, choice = self.gate(tokens).softmax(-1).max(dim=-1)
        chosen = F.one_hot(choice, 3).to(x.dtype) * weight.unsqueeze(-1)
        return torch.einsum("ne,nd,edh->nh", chosen, tokens, self.experts).view_as(x)


class Quantizer(nn.Module):
    def forward(self, x):
        with torch.no_grad():
            scale = x.abs().amax(dim=-1, keepdim=True).clamp(min=1e-5) / 7
        y = x / scale
        return (y + (y.round() - y).detach()) * scale


class Contrastive(nn.Module):
    def __init__(self):
        super().__init__()
        self.temperature = nn.Parameter(torch.tensor(0.5))

    def forward(self, x):
        a, b = F.normalize(x[:, 0], dim=-1), F.normalize(x[:, -1], dim=-1)
        logits = self.temperature.exp() * a @ b.t()
        labels = torch.arange(logits.shape[0], device=logits.device)
        return (F.cross_entropy(logits, labels) + F.cross_entropy(logits.T, labels)) / 2


class LanguageLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.loss = nn.Embedding(CLASSES, WIDTH), nn.CrossEntropyLoss(ignore_index=0)

    def forward(self, x, labels):
        logits = F.linear(x + self.embed(labels), self.embed.weight) / 8
        shifted, targets = logits[..., :-1, :].contiguous(), labels[..., 1:].contiguous()
        loss = self.loss(shifted.view(-1, CLASSES), targets.view(-1))
        return loss + 1e-2 * torch.logsumexp(logits, -1).square().mean()


class FocalLoss(nn.Module):
    def forward(self, x, labels):
        logs = F.log_softmax(x, dim=-1)
        picked = logs.gather(-1, labels.unsqueeze(-1)).squeeze(-1)
        mask = labels.ne(0).float()
        focal = (-((1 - picked.exp()) ** 2) * picked * mask).sum() / mask.sum().clamp_min(1)
        targets = torch.zeros_like(x).scatter_(-1, labels[..., None], 1.0)
        return focal + F.binary_cross_entropy_with_logits(x, targets)


class SqueezedConvolution(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(
            nn.Conv1d(WIDTH, WIDTH, 3, padding=1, groups=4),
            nn.BatchNorm1d(WIDTH),
            nn.ReLU(inplace=True),
            nn.GroupNorm(2, WIDTH),
        )
        self.gate = nn.Sequential(nn.AdaptiveAvgPool1d(1), nn.Conv1d(WIDTH, WIDTH, 1), nn.Sigmoid())

    def forward(self, x):
        y = self.body(x.permute(0, 2, 1))
        y = F.pad(y * self.gate(y).expand_as(y), (1, 0), mode="reflect")
        return F.interpolate(y, scale_factor=2.0, mode="linear")


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(WIDTH, HEADS, 8, batch_first=True)

    def forward(self, x):
        positions = torch.arange(x.size(1)).unsqueeze(1) / 10 ** torch.linspace(0, 2, WIDTH // 2)
        table = torch.zeros(x.size(1), WIDTH)
        table[:, 0::2], table[:, 1::2] = positions.sin(), positions.cos()
        return self.layer(x + table)


class PaddedEncoder(nn.Module):
    def __init__(self):
        super().__init__()
        layer = nn.TransformerEncoderLayer(WIDTH, HEADS, 8, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 1)

    def forward(self, x, labels):
        is_padding = (labels < 4) & (torch.arange(x.size(1)) > 0)
        is_later = torch.full((x.size(1), x.size(1)), True).triu(1)
        return self.encoder(x, mask=is_later, src_key_padding_mask=is_padding)


MODULES = [
    *(RMSNorm, ResponseNorm, Rotary, InterleavedRotary, GatedMLP, CausalAttention),
    *(WindowedAttention, GroupedAttention, Router, Quantizer, Contrastive, LanguageLoss),
    *(FocalLoss, SqueezedConvolution, Encoder),
]
