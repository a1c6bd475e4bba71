"""Hidden states of a frozen model, computed in the engine's batches and on its shared prefixes.

A state has two rows. The first is the last layer's output at the second-to-last token. The second is what that layer's
feed-forward block added, under the same normalisation. That is enough to work out, without another pass, what the
first would be if the singular values of the block's last matrix were scaled.
"""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from trinity.core.model import ProviderError
from trinity.models.local.engine import Engine


@dataclass(eq=False)
class Reading:
    """A generation that ends at its first choice."""

    tokens: list[int]
    prompt_length: int = 0
    path: list[int] = field(default_factory=list)
    reused: int = 0
    images: dict[int, bytes] = field(default_factory=dict)
    found: Tensor | None = None

    @property
    def finished(self) -> bool:
        return self.found is not None

    def choose(self, row: Tensor) -> None:
        self.found = row.reshape(2, -1)

    def result(self) -> Any:
        assert self.found is not None
        return self.found.numpy().copy()


class _Tapped(nn.Module):
    """The final norm, with the last feed-forward block's share beside its output."""

    def __init__(self, norm: nn.Module, block: nn.Module | None) -> None:
        super().__init__()
        self.norm = norm
        self._added: Tensor | float = 0
        if block is not None:
            block.register_forward_hook(lambda _, __, output: setattr(self, "_added", output))

    def forward(self, hidden: Tensor) -> Tensor:
        return torch.cat([self.norm(hidden), self._added * hidden.pow(2).mean(-1, keepdim=True).rsqrt()], dim=-1)


class HiddenStates:
    def __init__(self, network: Any, tokenizer: Any) -> None:
        body, self._tokenizer = network.base_model, tokenizer
        if not hasattr(body, "norm"):
            raise ValueError("its hidden states cannot be read; use a plain text decoder")
        plain = network.config.model_type in ("llama", "mistral", "qwen2", "qwen3")
        self._block, self._norm = body.layers[-1].mlp if plain else None, body.norm
        self._inner, self._device = network.config.intermediate_size, network.device
        body.norm, network.lm_head = _Tapped(body.norm, self._block), nn.Identity()
        self._engine = Engine(network, tokenizer)
        self.advance = self._engine.advance

    def begin(self, text: str | None) -> Reading:
        if text is None:
            return Reading([], found=self._directions())
        tokens = self._tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True)
        return Reading(tokens[-self._engine.context : -1])

    @torch.inference_mode()
    def _directions(self) -> Tensor:
        """The matrix's left singular vectors, the largest first; and each as it comes out of the final norm."""
        if self._block is None:
            raise ProviderError("fatal", "offsets need a reader of the Llama, Mistral or Qwen family")
        matrix = self._block.down_proj(torch.eye(self._inner, device=self._device, dtype=self._norm.weight.dtype))
        vectors = torch.linalg.svd(matrix.float().cpu(), full_matrices=False).Vh
        return torch.stack([vectors, vectors * self._norm.weight.float().cpu()])
