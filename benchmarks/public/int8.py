"""A network's linear layers in 8-bit integers, which a CPU with VNNI multiplies twice as fast as bfloat16.

A few channels of a transformer's activations are far larger than the rest, and would leave those no precision. So the
inputs and the weights are first rotated by one Hadamard matrix, which spreads them out and keeps the product.
"""

import torch
from torch import nn

_BLOCK, _LARGEST, _ZERO = 64, 127, 128
#: oneDNN lays weights out for a typical number of rows.
_TYPICAL_ROWS = 64


def _hadamard():
    matrix = torch.ones(1, 1)
    while len(matrix) < _BLOCK:
        matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), matrix)
    return matrix / _BLOCK**0.5


_ROTATION = _hadamard()


def _rounded(matrix):
    """Each row, rotated, as whole numbers from -127 to 127, and the scale of each row."""
    rows = (matrix.reshape(-1, _BLOCK).float() @ _ROTATION).view(-1, matrix.shape[-1])
    scales = rows.abs().amax(1, keepdim=True).clamp_(min=1e-12) / _LARGEST
    return rows.div_(scales).round_(), scales


class Int8Linear(nn.Module):
    """Each token has a scale of its own, so its result does not depend on the rest of its batch."""

    def __init__(self, layer: nn.Linear):
        super().__init__()
        weights, scales = _rounded(layer.weight)
        packed = torch.ops.onednn.qlinear_prepack(weights.to(torch.int8), [_TYPICAL_ROWS, layer.in_features])
        self._weights = packed, scales.flatten(), torch.zeros(layer.out_features, dtype=torch.long), None

    def forward(self, inputs):
        rows, scales = _rounded(inputs)
        product = torch.ops.onednn.qlinear_pointwise(
            rows.add_(_ZERO).to(torch.uint8), 1.0, _ZERO, *self._weights, 1.0, 0, torch.float32, "none", [], ""
        )
        return product.mul_(scales).to(inputs.dtype).view(*inputs.shape[:-1], -1)


def quantise(module: nn.Module) -> None:
    for name, child in list(module.named_children()):
        if type(child) is nn.Linear and child.bias is None and child.in_features % _BLOCK == 0:
            setattr(module, name, Int8Linear(child))
        else:
            quantise(child)
