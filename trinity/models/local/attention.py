"""Attention for many sequences packed in one row, without padding, over one shared store of keys and values."""

from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

_ROOT = -1


class Prefixes:
    """A trie over tokens with one slot for each node. It holds no tensors."""

    def __init__(self, capacity: int) -> None:
        self._free = list(range(capacity))[::-1]
        self._slots: dict[tuple[int, int], int] = {}
        # Oldest first. A slot is always older than its parent, so eviction takes leaves and orphans nothing.
        self._by_age: OrderedDict[int, tuple[int, int]] = OrderedDict()

    def child(self, path: list[int], token: int) -> int | None:
        """The slot of `token` after the slots in `path`, if it is held."""
        return self._slots.get((path[-1] if path else _ROOT, token))

    def add(self, path: list[int], token: int) -> int:
        """Give `token` a slot. The caller has made room, and calls `touch` on the path before making room again."""
        key = (path[-1] if path else _ROOT, token)
        slot = self._slots[key] = self._free.pop()
        self._by_age[slot] = key
        return slot

    def touch(self, path: list[int]) -> None:
        for slot in reversed(path):
            self._by_age.move_to_end(slot)

    def make_room(self, count: int, in_use: Iterable[list[int]]) -> int:
        """Free up to `count` slots, sparing the paths in use. Returns how many are free."""
        if len(self._free) < count:
            spared: set[int] = set()
            for path in in_use:
                self.touch(path)
                spared.update(path)
            while len(self._free) < count and len(self._by_age) > len(spared):
                slot, key = self._by_age.popitem(last=False)
                del self._slots[key]
                self._free.append(slot)
        return len(self._free)


NAME = "trinity_packed"

# Short runs of tokens are cheaper to attend together under a mask than one by one, up to about this many scores.
_GROUP_AREA = 16_384


@dataclass
class TokenSpan:
    """The last `count` slots of `path` are computed in this pass, from `tokens`."""

    path: list[int]
    tokens: list[int]

    @property
    def count(self) -> int:
        return len(self.tokens)


class Store:
    """Keys and values by layer and slot. Untouched slots take no memory on a CPU."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._layers: dict[int, tuple[Tensor, Tensor]] = {}

    def write(self, layer: int, slots: Tensor, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        if layer not in self._layers:
            self._layers[layer] = (
                keys.new_empty(self._capacity, *keys.shape[1:]),
                values.new_empty(self._capacity, *values.shape[1:]),
            )
        all_keys, all_values = self._layers[layer]
        return all_keys.index_copy_(0, slots, keys), all_values.index_copy_(0, slots, values)


class Packing:
    """Where each token of one forward pass is stored, and what it may look at."""

    def __init__(self, runs: list[TokenSpan], store: Store, device: torch.device) -> None:
        self.runs, self.store = runs, store
        self.slots = torch.tensor([slot for run in runs for slot in run.path[-run.count :]], device=device)
        self._runs, self._device = _grouped(runs), device
        self._groups: dict[int | None, list[tuple[Tensor, Tensor]]] = {}

    def groups(self, window: int | None) -> list[tuple[Tensor, Tensor]]:
        """Each group's slots and mask, for the layers in which a token sees only the last `window` tokens."""
        if window not in self._groups:
            masks = (_mask(runs, window) for runs in self._runs)
            self._groups[window] = [(slots.to(self._device), mask.to(self._device)) for slots, mask in masks]
        return self._groups[window]


def _grouped(runs: list[TokenSpan]) -> list[list[TokenSpan]]:
    groups: list[list[TokenSpan]] = []
    rows, columns = 0, set[int]()
    for run in runs:
        rows, columns = rows + run.count, columns.union(run.path)
        if not groups or rows * len(columns) > _GROUP_AREA:
            groups.append([])
            rows, columns = run.count, set(run.path)
        groups[-1].append(run)
    return groups


def _mask(runs: list[TokenSpan], window: int | None) -> tuple[Tensor, Tensor]:
    column = {slot: index for index, slot in enumerate(dict.fromkeys(slot for run in runs for slot in run.path))}
    blocks = []
    for run in runs:
        block = torch.zeros(run.count, len(column), dtype=torch.bool)
        causal = torch.ones(run.count, len(run.path), dtype=torch.bool).tril(len(run.path) - run.count)
        block[:, [column[slot] for slot in run.path]] = (
            causal.triu(len(run.path) - run.count - window + 1) if window else causal
        )
        blocks.append(block)
    return torch.tensor(list(column)), torch.cat(blocks)


def _attend(module: Any, query: Tensor, key: Tensor, value: Tensor, _: object, **options: Any) -> tuple[Tensor, None]:
    if options.get("softcap") is not None or options.get("s_aux") is not None:
        raise ValueError("its attention is not plain softmax attention")
    packing: Packing = options["packing"]
    keys, values = packing.store.write(
        module.layer_idx, packing.slots, key[0].transpose(0, 1), value[0].transpose(0, 1)
    )
    outputs, row = [], 0
    for slots, mask in packing.groups(options.get("sliding_window")):
        outputs.append(
            scaled_dot_product_attention(
                query[:, :, row : row + len(mask)],
                keys.index_select(0, slots).transpose(0, 1)[None],
                values.index_select(0, slots).transpose(0, 1)[None],
                attn_mask=mask,
                scale=options.get("scaling"),
                enable_gqa=True,
            )
        )
        row += len(mask)
    return torch.cat(outputs, dim=2).transpose(1, 2), None


AttentionInterface.register(NAME, _attend)
