"""Continuous batching: each forward pass advances every sequence in progress, whenever it began."""

from abc import ABC, abstractmethod
from collections import ChainMap
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from trinity.core.model import ProviderError, Request
from trinity.models.local.attention import Packing, Prefixes, Store, TokenSpan
from trinity.models.local.generation import VISION_FAMILIES, Generation, ImageEncoder, TokenSequence, Vocabulary

S = TypeVar("S", bound=TokenSequence)
_CPU_SLOTS, _GPU_SLOTS = 4096, 32_768
_CPU_PASS_TOKENS, _GPU_PASS_TOKENS = 384, 16_384
#: Eviction walks every path in use, so it frees enough slots for this many passes.
_PASSES_AHEAD = 16
#: All but cuDNN's attention, which makes a plan for each new shape. Here nearly every pass has a new shape.
_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class _Scheduler(ABC, Generic[S]):
    """Decides which tokens each forward pass computes, and makes the pass."""

    def __init__(self, network: Any, slots: int | None = None) -> None:
        on_cpu = network.device.type == "cpu"
        slots = slots or (_CPU_SLOTS if on_cpu else _GPU_SLOTS)
        self._network, self._pass_tokens = network, _CPU_PASS_TOKENS if on_cpu else _GPU_PASS_TOKENS
        self._context: int = min(slots, network.config.get_text_config().max_position_embeddings)
        self._image_encoder = ImageEncoder(network) if network.config.model_type in VISION_FAMILIES else None
        self._prefixes, self._store = Prefixes(slots), Store(slots)

    @torch.inference_mode()
    def advance(self, sequences: list[S]) -> None:
        """Make one forward pass for unfinished sequences. The earliest have the first claim on memory."""
        spans: list[TokenSpan] = []
        rows: dict[int, int] = {}
        ready: list[S] = []
        most = self._free_slots(sequences)
        for sequence in sequences:
            if len(rows) >= most:
                break
            if span := self._extend(sequence, most - len(rows), rows):
                spans.append(span)
            if len(sequence.path) == len(sequence.tokens):
                ready.append(sequence)
        images = ChainMap(*(sequence.images for sequence in sequences))
        self._deliver(ready, self._forward(spans, [rows[sequence.path[-1]] for sequence in ready], images))
        for sequence in ready:
            if sequence.finished:
                self._prefixes.touch(sequence.path)

    @abstractmethod
    def _deliver(self, sequences: list[S], outputs: Tensor) -> None:
        """Give each sequence the network's output at its last token, which is one row of `outputs`."""

    def _free_slots(self, sequences: list[S]) -> int:
        """Return how many tokens this pass may compute. When memory is full, the latest sequence starts again."""
        wanted = min(sum(len(each.tokens) - len(each.path) for each in sequences), self._pass_tokens)
        while self._prefixes.free < wanted:
            self._prefixes.evict(min(_PASSES_AHEAD * wanted, self._pass_tokens), (each.path for each in sequences))
            if self._prefixes.free:
                break
            latest = next(each for each in reversed(sequences) if each.path)
            latest.path, latest.reused = [], 0
        return min(self._prefixes.free, self._pass_tokens)

    def _extend(self, sequence: S, most: int, rows: dict[int, int]) -> TokenSpan | None:
        """Follow the cached prefix, then give slots to at most `most` new tokens.

        `rows` maps each slot that this pass computes to its row in the pass.
        """
        path, tokens = sequence.path, sequence.tokens
        new: list[int] = []
        while len(path) < len(tokens) and len(new) < most:
            token = tokens[len(path)]
            slot = self._prefixes.child(path, token)
            # Outputs are not cached, so a last token from an earlier pass is computed again.
            if slot is None or (len(path) == len(tokens) - 1 and slot not in rows):
                slot = self._prefixes.add(path, token) if slot is None else slot
                rows[slot] = len(rows)
                new.append(token)
            elif len(path) < sequence.prompt_length:
                sequence.reused += 1
            path.append(slot)
        return TokenSpan(path, new) if new else None

    def _forward(self, spans: list[TokenSpan], rows: list[int], images: Mapping[int, bytes]) -> Tensor:
        device, tokens = self._network.device, [token for span in spans for token in span.tokens]
        positions = [position for span in spans for position in range(len(span.path) - span.count, len(span.path))]
        with sdpa_kernel(_BACKENDS):
            outputs: Tensor = self._network(
                input_ids=None if self._image_encoder else torch.tensor([tokens], device=device),
                inputs_embeds=self._image_encoder.embed(tokens, images)[None] if self._image_encoder else None,
                position_ids=torch.tensor([positions], device=device),
                logits_to_keep=torch.tensor(rows, dtype=torch.long, device=device),
                use_cache=False,
                packing=Packing(spans, self._store, device),
            ).logits[0]
        return outputs


class Engine(_Scheduler[Generation]):
    """Writes replies. Decoding is greedy."""

    def __init__(self, network: Any, tokenizer: Any, slots: int | None = None) -> None:
        super().__init__(network, slots)
        stops = network.generation_config.eos_token_id
        stops = [stops] if isinstance(stops, int) else stops or []
        size = network.config.get_text_config().vocab_size
        self._vocabulary = Vocabulary(tokenizer, size, self._image_encoder, stops)

    def begin(self, request: Request) -> Generation:
        return Generation(request, self._vocabulary, self._context)

    def _deliver(self, sequences: list[Generation], outputs: Tensor) -> None:
        """Choose all tokens in one step on the network's device, so that no logits are copied from a GPU."""
        masks = {row: mask for row, each in enumerate(sequences) if (mask := each.allowed_tokens()) is not None}
        if masks:
            allowed = torch.stack([mask[: outputs.shape[1]] for mask in masks.values()]).to(outputs.device)
            outputs[[*masks]] = outputs[[*masks]].masked_fill_(allowed == 0, float("-inf"))
        for generation, token in zip(sequences, outputs.float().argmax(dim=1).tolist(), strict=True):
            generation.append(token)


@dataclass(eq=False)
class Reading(TokenSequence):
    """A text whose hidden state is wanted."""

    state: Tensor | None = None

    @property
    def finished(self) -> bool:
        return self.state is not None

    def result(self) -> Any:
        assert self.state is not None
        return self.state.numpy().copy()


class HiddenStates(_Scheduler[Reading]):
    """Reads the hidden states of texts, for a coordinator.

    A state has two rows. The first is the last layer's output at the second-to-last token. The second is what that
    layer's feed-forward block added, under the same normalisation. That is enough to work out, without another pass,
    what the first would be if the singular values of the block's last matrix were scaled.
    """

    def __init__(self, network: Any, tokenizer: Any) -> None:
        body, self._tokenizer = network.base_model, tokenizer
        if not hasattr(body, "norm"):
            raise ValueError("its hidden states cannot be read; use a plain text decoder")
        super().__init__(network)
        known_layout = network.config.model_type in ("llama", "mistral", "qwen2", "qwen3")
        self._block, self._norm = body.layers[-1].mlp if known_layout else None, body.norm
        body.norm, network.lm_head = _NormWithBlockOutput(body.norm, self._block), nn.Identity()

    def begin(self, text: str | None) -> Reading:
        """Start reading `text`. For None, the result is the singular directions instead."""
        if text is None:
            return Reading([], state=self._directions())
        tokens = self._tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True)
        return Reading(tokens[-self._context : -1])

    def _deliver(self, sequences: list[Reading], outputs: Tensor) -> None:
        for reading, row in zip(sequences, outputs.float().cpu(), strict=True):
            reading.state = row.reshape(2, -1)

    @torch.inference_mode()
    def _directions(self) -> Tensor:
        """Return the matrix's left singular vectors, largest first, and each as it comes out of the final norm."""
        if self._block is None:
            raise ProviderError("fatal", "offsets need a reader of the Llama, Mistral or Qwen family")
        matrix = self._block.down_proj(torch.eye(self._network.config.intermediate_size).to(self._norm.weight))
        vectors = torch.linalg.svd(matrix.float().cpu(), full_matrices=False).Vh
        return torch.stack([vectors, vectors * self._norm.weight.float().cpu()])


class _NormWithBlockOutput(nn.Module):
    """Replaces the final norm, and puts the last feed-forward block's normalised output beside the norm's own."""

    def __init__(self, norm: nn.Module, block: nn.Module | None) -> None:
        super().__init__()
        self.norm = norm
        self._added: Tensor | float = 0
        if block is not None:
            block.register_forward_hook(lambda _, __, output: setattr(self, "_added", output))

    def forward(self, hidden: Tensor) -> Tensor:
        return torch.cat([self.norm(hidden), self._added * hidden.pow(2).mean(-1, keepdim=True).rsqrt()], dim=-1)
