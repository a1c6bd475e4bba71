"""Continuous batching: each forward pass advances every reply in progress, old or new."""

from collections import ChainMap
from collections.abc import Mapping
from typing import Any

import torch

from trinity.core.model import Request
from trinity.models.local.attention import Packing, Store, TokenSpan
from trinity.models.local.generation import Generation, Vocabulary
from trinity.models.local.prefixes import Prefixes
from trinity.models.local.vision import FAMILIES, ImageEncoder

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
