"""Continuous batching: each forward pass advances every reply in progress, old or new."""

from collections import ChainMap
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from trinity.core.model import ProviderError, Request
from trinity.models.local.attention import Packing, Prefixes, Store, TokenSpan
from trinity.models.local.generation import FAMILIES, Generation, ImageEncoder, Vocabulary

_CPU_SLOTS, _GPU_SLOTS = 4096, 32_768
_CPU_PASS_TOKENS, _GPU_PASS_TOKENS = 384, 4096


class Engine:
    def __init__(self, network: Any, tokenizer: Any, slots: int | None = None) -> None:
        self._network = network
        on_cpu = network.device.type == "cpu"
        slots = slots or (_CPU_SLOTS if on_cpu else _GPU_SLOTS)
        self._pass_tokens = _CPU_PASS_TOKENS if on_cpu else _GPU_PASS_TOKENS
        config = network.config.get_text_config()
        self._image_encoder = ImageEncoder(network) if network.config.model_type in FAMILIES else None
        self.context = min(slots, config.max_position_embeddings)
        stops = network.generation_config.eos_token_id
        stops = [stops] if isinstance(stops, int) else stops or []
        self._vocabulary = Vocabulary(tokenizer, config.vocab_size, self._image_encoder, stops)
        self._prefixes, self._store = Prefixes(slots), Store(slots)

    def begin(self, request: Request) -> Generation:
        return Generation(request, self._vocabulary, self.context)

    @torch.inference_mode()
    def advance(self, generations: list[Generation]) -> None:
        """Make one forward pass for unfinished generations, of which the earliest have the first claim on memory."""
        runs: list[TokenSpan] = []
        rows: dict[int, int] = {}
        choosing: list[Generation] = []
        room = self._make_room(generations)
        for generation in generations:
            if len(rows) >= room:
                break
            if run := self._extend(generation, room - len(rows), rows):
                runs.append(run)
            if len(generation.path) == len(generation.tokens):
                choosing.append(generation)
        images = ChainMap(*(generation.images for generation in generations))
        logits = self._forward(runs, [rows[generation.path[-1]] for generation in choosing], images)
        for generation, row in zip(choosing, logits, strict=True):
            generation.choose(row)

    def _make_room(self, generations: list[Generation]) -> int:
        """How many tokens this pass may compute. When memory is full, the latest generation starts again."""
        while not (free := self._prefixes.make_room(self._pass_tokens, (each.path for each in generations))):
            latest = next(each for each in reversed(generations) if each.path)
            latest.path, latest.reused = [], 0
        return min(free, self._pass_tokens)

    def _extend(self, generation: Generation, room: int, rows: dict[int, int]) -> TokenSpan | None:
        """Walk the known prefix, then give slots to what is new. `rows` maps the slots of this pass to its rows."""
        path, tokens = generation.path, generation.tokens
        fresh: list[int] = []
        while len(path) < len(tokens) and len(fresh) < room:
            token = tokens[len(path)]
            slot = self._prefixes.child(path, token)
            # Logits are not kept, so a last token from an earlier pass is computed again.
            if slot is None or (len(path) == len(tokens) - 1 and slot not in rows):
                slot = self._prefixes.add(path, token) if slot is None else slot
                rows[slot] = len(rows)
                fresh.append(token)
            elif len(path) < generation.prompt_length:
                generation.reused += 1
            path.append(slot)
        self._prefixes.touch(path)
        return TokenSpan(list(path), fresh) if fresh else None

    def _forward(self, runs: list[TokenSpan], rows: list[int], images: Mapping[int, bytes]) -> torch.Tensor:
        device, tokens = self._network.device, [token for run in runs for token in run.tokens]
        positions = [position for run in runs for position in range(len(run.path) - run.count, len(run.path))]
        output = self._network(
            input_ids=None if self._image_encoder else torch.tensor([tokens], device=device),
            inputs_embeds=self._image_encoder.embed(tokens, images)[None] if self._image_encoder else None,
            position_ids=torch.tensor([positions], device=device),
            logits_to_keep=torch.tensor(rows, dtype=torch.long, device=device),
            use_cache=False,
            packing=Packing(runs, self._store, device),
        )
        logits: torch.Tensor = output.logits[0].float().cpu()
        return logits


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
