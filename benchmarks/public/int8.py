"""The actor in 8-bit integers, on one core of any x86 CPU with AVX2. It compiles int8.c with `cc`.

A few channels of a transformer's activations are far larger than the rest, and would leave those no precision. So the
inputs and the weights are first rotated by one Hadamard matrix, which spreads them out and keeps the product.

The speed comes from adding 32 products in 16 bits. The scales bound both vectors' lengths, so the sum always fits.
"""

import ctypes
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import torch
from torch import nn
from transformers import AttentionInterface

_BLOCK, _PANEL, _HEAD, _ZERO, _LOOKAHEAD = 64, 16, 64, 64, 8
#: The largest number, and the greatest length of 32 of them. Rounding adds up to 2.83 to a length.
_INPUTS, _WEIGHTS = (63, 125), (127, 252)


@cache
def _kernels():
    with tempfile.TemporaryDirectory() as folder:
        flags = ["-O3", "-mavx2", "-mfma", "-mf16c", "-ffast-math", "-fno-strict-aliasing", "-fPIC", "-c"]
        # Linked apart, since -ffast-math would otherwise change the rounding mode of the whole process.
        subprocess.run(["cc", *flags, Path(__file__).with_suffix(".c"), "-o", "int8.o"], cwd=folder, check=True)
        subprocess.run(["cc", "-shared", "int8.o", "-o", "int8.so", "-lm"], cwd=folder, check=True)
        return ctypes.CDLL(f"{folder}/int8.so")


def _call(kernel, *arguments):
    kernel(*(ctypes.c_void_p(each.data_ptr()) if torch.is_tensor(each) else each for each in arguments))


def _rotated(matrix, largest, longest):
    """The rotated blocks of each row, and the scale of each block."""
    blocks = matrix.reshape(-1, matrix.shape[-1] // _BLOCK, _BLOCK).to(torch.float32, copy=True).contiguous()
    scales = torch.empty(*blocks.shape[:2], 1)
    _call(_kernels().rotate, blocks, scales, scales.numel(), largest, longest)
    return blocks, scales


class Int8Linear(nn.Module):
    """Each token has scales of its own, so its result does not depend on the rest of its batch."""

    def __init__(self, layer: nn.Linear):
        super().__init__()
        blocks, scales = _rotated(layer.weight, *_WEIGHTS)
        scales = scales.amax(1, keepdim=True)
        whole = blocks.div_(scales).round_().to(torch.int8)
        # By panel, block, four inputs, output, and the input among those four.
        whole = whole.view(-1, _PANEL, blocks.shape[1], _BLOCK // 4, 4).permute(0, 2, 3, 1, 4).contiguous()
        offsets = (-_ZERO * whole.unflatten(-1, (2, 2)).sum((2, 5), dtype=torch.int32)).to(torch.int16)
        self._weights = torch.cat([offsets.flatten(2).view(torch.int8), whole.flatten(2)], 2)
        self._scales = scales.flatten()

    def forward(self, inputs):
        blocks, scales = _rotated(inputs, *_INPUTS)
        whole = blocks.div_(scales).round_().add_(_ZERO).to(torch.uint8)
        out = torch.empty(len(whole), len(self._scales))
        _call(_kernels().linear, whole, scales, self._weights, out, len(out), inputs.shape[-1], out.shape[1])
        return out.mul_(self._scales).to(inputs.dtype).view(*inputs.shape[:-1], out.shape[1])


class _Attention:
    """Reads keys and values where they lie. The engine's own attention copies them for each pass."""

    def __init__(self, slots: int):
        self._slots, self._layers, self._packing, self._paths = slots, {}, None, ()

    def __call__(self, module, query, key, value, _, *, packing, scaling, **options):
        if key.shape[-1] != _HEAD or options.get("sliding_window"):
            raise ValueError(f"int8 needs full attention, with heads of {_HEAD} numbers")
        if packing is not self._packing:
            self._packing, self._paths = packing, _paths(packing.spans)
        if module.layer_idx not in self._layers:
            self._layers[module.layer_idx] = torch.empty(2, key.shape[1], self._slots, _HEAD, dtype=torch.float16)
        keys, values = self._layers[module.layer_idx].index_copy_(2, packing.slots, torch.cat([key, value]).half())
        queries = (query[0].float() * scaling).contiguous()
        out = torch.empty_like(queries)
        sizes = out.shape[1], len(queries), len(keys), self._slots
        _call(_kernels().attend, queries, keys, values, *self._paths, out, *sizes)
        return out.transpose(0, 1)[None].to(query.dtype), None


def _paths(runs):
    paths, starts, lengths = [], [], []
    for run in runs:
        starts += [len(paths)] * run.count
        lengths += range(len(run.path) - run.count + 1, len(run.path) + 1)
        paths += run.path
    return [torch.tensor(each, dtype=torch.int32) for each in (paths + [0] * _LOOKAHEAD, starts, lengths)]


def quantise(network: nn.Module, slots: int) -> None:
    """For a network that the engine will run with this many slots."""
    for module in [*network.modules()]:
        for name, child in [*module.named_children()]:
            if (
                type(child) is nn.Linear
                and child.bias is None
                and child.in_features % _BLOCK == 0 == child.out_features % _PANEL
            ):
                setattr(module, name, Int8Linear(child))
                child.weight = None
    network.config._attn_implementation = name = f"trinity_int8_{id(network)}"
    AttentionInterface.register(name, _Attention(slots))
