"""Attention for many sequences at once, packed in one row without padding, over one shared cache.

The cache has a *slot* for each token's keys and values. A sequence's *path* is the list of its tokens' slots, and
sequences with a common prefix share that prefix's slots.
"""

import itertools
from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

NAME = "trinity_packed"
_ROOT = -1
#: Short spans are cheaper to attend to together, under a mask, than one by one, up to about this many scores.
_MAX_GROUP_SCORES = 16_384
_MAX_FLASH_HEAD_SIZE = 256


class Prefixes:
    """Which slot holds which token after which prefix: a trie with a slot for each node. It holds no tensors."""

    def __init__(self, capacity: int) -> None:
        self._free = list(range(capacity))[::-1]
        self._slots: dict[tuple[int, int], int] = {}
        # A slot always comes before its parent here, so eviction takes leaves and orphans nothing.
        self._eviction_order: OrderedDict[int, tuple[int, int]] = OrderedDict()

    @property
    def free(self) -> int:
        return len(self._free)

    def child(self, path: list[int], token: int) -> int | None:
        """Return the slot of `token` after `path`, if it has one."""
        return self._slots.get((path[-1] if path else _ROOT, token))

    def add(self, path: list[int], token: int) -> int:
        """Give a free slot to `token` after `path`."""
        key = (path[-1] if path else _ROOT, token)
        slot = self._slots[key] = self._free.pop()
        self._eviction_order[slot] = key
        self._eviction_order.move_to_end(slot, last=False)
        return slot

    def touch(self, path: list[int]) -> None:
        """Make these slots the last to be evicted."""
        for slot in reversed(path):
            self._eviction_order.move_to_end(slot)

    def evict(self, count: int, in_use: Iterable[list[int]]) -> None:
        """Free slots until `count` are free, or until only the paths in use are left."""
        spared: set[int] = set()
        for path in in_use:
            self.touch(path)
            spared.update(path)
        while self.free < count and len(self._eviction_order) > len(spared):
            slot, key = self._eviction_order.popitem(last=False)
            del self._slots[key]
            self._free.append(slot)


class Store:
    """The keys and values of each layer, by slot. On a CPU, slots that were never written take no memory."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._layers: dict[int, tuple[Tensor, Tensor]] = {}

    def write(self, layer: int, slots: Tensor, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Store keys and values in `slots`, and return all that the layer holds."""
        if layer not in self._layers:
            self._layers[layer] = (
                keys.new_empty(self._capacity, *keys.shape[1:]),
                values.new_empty(self._capacity, *values.shape[1:]),
            )
        all_keys, all_values = self._layers[layer]
        return all_keys.index_copy_(0, slots, keys), all_values.index_copy_(0, slots, values)


@dataclass
class TokenSpan:
    """The tokens of one sequence that a forward pass computes. Their slots are the last of `path`."""

    path: list[int]
    tokens: list[int]

    @property
    def count(self) -> int:
        return len(self.tokens)


class Packing:
    """One forward pass: where each of its tokens is stored, and which slots it attends to."""

    def __init__(self, spans: list[TokenSpan], store: Store, device: torch.device) -> None:
        self.spans, self.store, self._device = spans, store, device
        self.slots = torch.tensor([slot for span in spans for slot in span.path[-span.count :]], device=device)
        self.has_flash = _has_flash_attention(device)
        self._masks: dict[int | None, list[tuple[Tensor, Tensor]]] = {}

    def attend_masked(self, query: Tensor, keys: Tensor, values: Tensor, scale: Any, window: int | None) -> Tensor:
        """Attend in small groups of spans, each of which reads a shared prefix only once. This suits a CPU."""
        if window not in self._masks:
            masks = (_mask(group, window) for group in _grouped(self.spans))
            self._masks[window] = [(slots.to(self._device), mask.to(self._device)) for slots, mask in masks]
        groups = self._masks[window]
        queries = torch.split(query, [len(mask) for _, mask in groups], dim=2)
        outputs = [
            scaled_dot_product_attention(
                rows,
                keys.index_select(0, slots).transpose(0, 1)[None],
                values.index_select(0, slots).transpose(0, 1)[None],
                attn_mask=mask,
                scale=scale,
                enable_gqa=True,
            )
            for (slots, mask), rows in zip(groups, queries, strict=True)
        ]
        return torch.cat(outputs, dim=2).transpose(1, 2)

    def attend_flash(self, query: Tensor, keys: Tensor, values: Tensor, scale: Any, window: int | None) -> Tensor:
        """Attend for all spans in one kernel. On a GPU, starting a kernel takes longer than running it."""
        slots, layout = self._flash_layout
        output: Tensor = torch.ops.aten._flash_attention_forward(
            query[0].transpose(0, 1),
            keys.index_select(0, slots),
            values.index_select(0, slots),
            *layout,
            dropout_p=0.0,
            is_causal=True,
            return_debug_mask=False,
            scale=scale,
            window_size_left=window - 1 if window else None,
            window_size_right=0 if window else None,
        )[0]
        return output[None]

    @cached_property
    def _flash_layout(self) -> tuple[Tensor, tuple[Tensor, Tensor, int, int]]:
        """All paths in a row; where each span's queries and keys start; and the most queries and keys in a span."""

        def on_device(numbers: Iterable[int]) -> Tensor:
            return torch.from_numpy(numpy.fromiter(numbers, numpy.int32)).to(self._device)

        queries, keys = [span.count for span in self.spans], [len(span.path) for span in self.spans]
        query_starts, key_starts = (on_device(itertools.accumulate(each, initial=0)) for each in (queries, keys))
        slots = on_device(itertools.chain.from_iterable(span.path for span in self.spans))
        return slots, (query_starts, key_starts, max(queries), max(keys))


def _has_flash_attention(device: torch.device) -> bool:
    if torch.device(device).type != "cuda":
        return False
    return torch.backends.cuda.is_flash_attention_available() and torch.cuda.get_device_capability(device) >= (8, 0)


def _grouped(spans: list[TokenSpan]) -> list[list[TokenSpan]]:
    groups: list[list[TokenSpan]] = []
    rows, columns = 0, set[int]()
    for span in spans:
        rows, columns = rows + span.count, columns.union(span.path)
        if not groups or rows * len(columns) > _MAX_GROUP_SCORES:
            groups.append([])
            rows, columns = span.count, set(span.path)
        groups[-1].append(span)
    return groups


def _mask(spans: list[TokenSpan], window: int | None) -> tuple[Tensor, Tensor]:
    """Return the slots that these spans read, and which token sees which. With a `window`, it sees only that many."""
    column = {slot: index for index, slot in enumerate(dict.fromkeys(slot for span in spans for slot in span.path))}
    blocks = []
    for span in spans:
        earlier = len(span.path) - span.count
        causal = torch.ones(span.count, len(span.path), dtype=torch.bool).tril(earlier)
        block = torch.zeros(span.count, len(column), dtype=torch.bool)
        block[:, [column[slot] for slot in span.path]] = causal.triu(earlier - window + 1) if window else causal
        blocks.append(block)
    return torch.tensor(list(column)), torch.cat(blocks)


def _attend(module: Any, query: Tensor, key: Tensor, value: Tensor, _: object, **options: Any) -> tuple[Tensor, None]:
    """The attention function that transformers calls in each layer."""
    if options.get("softcap") is not None or options.get("s_aux") is not None:
        raise ValueError("its attention is not plain softmax attention")
    packing: Packing = options["packing"]
    stored = packing.store.write(module.layer_idx, packing.slots, key[0].transpose(0, 1), value[0].transpose(0, 1))
    flash = packing.has_flash and key.shape[-1] == value.shape[-1] <= _MAX_FLASH_HEAD_SIZE
    attend = packing.attend_flash if flash else packing.attend_masked
    return attend(query, *stored, options.get("scaling"), options.get("sliding_window")), None


AttentionInterface.register(NAME, _attend)
