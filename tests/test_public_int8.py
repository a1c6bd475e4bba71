"""The benchmark's 8-bit actor computes what the network does."""

import pytest
import torch
from transformers import LlamaConfig, LlamaForCausalLM

from benchmarks.public.int8 import Int8Linear, quantise
from trinity.models.local.attention import Packing, Store, TokenSpan

pytestmark = pytest.mark.skipif(not torch.cpu._is_avx2_supported(), reason="its kernels need AVX2")


def error(found, right):
    return float((found - right).norm() / right.norm())


@pytest.mark.parametrize("rows", [1, 4, 7, 103])
@torch.no_grad()
def test_a_layer_is_close_to_its_original_even_where_its_sums_are_largest(rows):
    torch.manual_seed(0)
    layer, inputs = torch.nn.Linear(128, 32, bias=False), torch.randn(1, rows, 128)
    inputs[0, 0] = layer.weight[0] * 1000
    small = Int8Linear(layer)
    assert max(map(error, small(inputs)[0], layer(inputs)[0])) < 0.04
    assert torch.equal(small(inputs)[0, -1], small(inputs[:, -1:])[0, 0])


@torch.no_grad()
def test_a_network_gives_the_same_logits_over_scattered_slots_and_two_passes():
    torch.manual_seed(0)
    sizes = {"hidden_size": 256, "intermediate_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2}
    network = LlamaForCausalLM(LlamaConfig(vocab_size=32, num_hidden_layers=2, initializer_range=0.06, **sizes))
    tokens, path = torch.randint(32, (20,)), torch.randperm(40)[:20].tolist()
    right = network(tokens[None]).logits[0, 15:]
    quantise(network, 40)
    for start, end in [(0, 15), (15, 20)]:
        packing = Packing([TokenSpan(path[:end], tokens[start:end].tolist())], Store(40), "cpu")
        found = network(
            tokens[None, start:end], position_ids=torch.arange(start, end)[None], use_cache=False, packing=packing
        )
    assert error(found.logits[0], right) < 0.08
