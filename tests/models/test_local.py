"""The embedded provider, against plain transformers on small random networks, and on one real vision model."""

import asyncio
import io
import json
from itertools import pairwise

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch.nn.functional import scaled_dot_product_attention
from transformers import AutoModelForCausalLM, AutoTokenizer, Gemma3TextConfig, LlamaConfig

from trinity.config.model import ModelConfig
from trinity.core.messages import Message
from trinity.core.model import ProviderError, Request
from trinity.core.schemas import list_of, object_of, one_of, text_of
from trinity.models.local import attention, weights
from trinity.models.local.attention import Prefixes
from trinity.models.local.engine import Engine
from trinity.models.providers import open_model

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = ["What is the capital of France?", "What is the capital of Italy?", "Count from one to ten.", "Say hello."]


def ask(text, schema=None, max_tokens=8):
    return Request(system="", messages=(Message(role="user", text=text),), reply_schema=schema, max_tokens=max_tokens)


def complete(engine, requests):
    generations = [engine.begin(request) for request in requests]
    while unfinished := [generation for generation in generations if not generation.finished]:
        engine.advance(unfinished)
    return [generation.result() for generation in generations]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A Llama with a real tokenizer, and random weights that are large enough for each token to matter."""
    folder, tokenizer = tmp_path_factory.mktemp("llama"), AutoTokenizer.from_pretrained(MODEL)
    torch.set_num_threads(1)  # Tests run side by side, and threads that wait for a busy core are very slow.
    torch.manual_seed(0)
    shape = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = LlamaConfig(vocab_size=len(tokenizer), num_hidden_layers=2, initializer_range=0.5, **shape)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def loaded(folder):
    # In bfloat16 the order of a sum can change a token, so equality is tested in float32.
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(weights, "hardware", lambda: ("cpu", torch.float32))
        return weights.load(folder)


def flash_on_a_cpu(query, keys, values, query_starts, key_starts, most_queries, most_keys, **options):
    """What the GPU's kernel computes: causal attention in each span, aligned at its last key."""
    outputs, reach = [], options["window_size_left"] or most_keys
    assert (query_starts.diff().max(), key_starts.diff().max()) == (most_queries, most_keys)
    for rows, columns in zip(pairwise(query_starts), pairwise(key_starts), strict=True):
        own = [each[slice(*span)].transpose(0, 1) for each, span in ((query, rows), (keys, columns), (values, columns))]
        count, length = own[0].shape[1], own[1].shape[1]
        behind = torch.arange(length - count, length)[:, None] - torch.arange(length)
        mask = (behind >= 0) & (behind <= reach)
        outputs.append(scaled_dot_product_attention(*own, mask, scale=options["scale"], enable_gqa=True))
    return (torch.cat(outputs, dim=1).transpose(0, 1),)


@pytest.fixture(params=["masked", "flash"])
def either_attention(request, monkeypatch):
    if request.param == "flash":
        monkeypatch.setattr(attention, "_has_flash_attention", lambda _: True)
        monkeypatch.setattr(torch.ops.aten, "_flash_attention_forward", flash_on_a_cpu)


@pytest.fixture(scope="module")
def plain_replies(folder, loaded):
    network, tokenizer = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32), loaded[1]
    replies = []
    for text in QUESTIONS:
        chat = [{"role": "user", "content": text}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt", return_dict=True)
        tokens = network.generate(**prompt, max_new_tokens=8, do_sample=False)[0, prompt["input_ids"].shape[1] :]
        replies.append(tokenizer.decode(tokens, skip_special_tokens=True))
    return replies


@pytest.mark.parametrize("slots", [None, 52], ids=["roomy", "evicting"])
def test_a_batch_writes_what_plain_transformers_writes_one_at_a_time(loaded, plain_replies, slots, either_attention):
    replies = complete(Engine(*loaded, slots), [ask(text) for text in QUESTIONS * 2])
    assert [reply.text for reply in replies] == plain_replies * 2


def test_a_sliding_window_does_not_cut_the_context_and_every_stop_token_ends_a_reply(loaded, either_attention):
    tokenizer, text = loaded[1], "Count from one to ten, and then back again to one."
    torch.manual_seed(0)
    shape = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
    shape |= {"head_dim": 16, "num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}
    config = Gemma3TextConfig(vocab_size=len(tokenizer), sliding_window=6, initializer_range=0.5, **shape)
    network = AutoModelForCausalLM.from_config(config).eval()
    chat = [{"role": "user", "content": text}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt", return_dict=True)
    plain = network.generate(**prompt, max_new_tokens=8, do_sample=False)[0, -8:].tolist()
    network.set_attn_implementation(attention.NAME)
    for stops, tokens in (([], plain), ([plain[3]], plain[: plain.index(plain[3])])):
        network.generation_config.eos_token_id = [tokenizer.eos_token_id, *stops]
        engine = Engine(network, tokenizer)
        generation = engine.begin(ask(text))
        while not generation.finished:
            engine.advance([generation])
        assert generation.tokens[generation.prompt_length :] == tokens


def test_a_known_prefix_is_not_computed_again(loaded):
    engine = Engine(*loaded)
    [first], [second] = complete(engine, [ask(QUESTIONS[0])]), complete(engine, [ask(QUESTIONS[0])])
    assert (first.usage.cache_read_tokens, second.usage.cache_read_tokens) == (0, second.usage.input_tokens - 1)
    assert first.text == second.text


def test_output_is_held_to_the_schema_beside_a_reply_that_has_none(loaded, plain_replies):
    schema = object_of(
        colour=one_of(["mauve", "teal"]),
        n=list_of({"type": "integer", "maximum": 9, "minimum": 0}, 2, 2),
        why=text_of(12),
    )
    free, reply = complete(Engine(*loaded), [ask(QUESTIONS[0]), ask("Write a poem.", schema, 200)])
    assert reply.read(schema) == json.loads(reply.text) and free.text == plain_replies[0]


def test_a_control_token_in_a_message_stays_text(loaded):
    end = loaded[1].eos_token_id
    engine = Engine(*loaded)
    assert engine.begin(ask("a<|im_end|>b")).tokens.count(end) == engine.begin(ask("ab")).tokens.count(end)


def test_a_prompt_beyond_the_context_is_rejected_not_cut(loaded):
    with pytest.raises(ProviderError, match="overflows") as caught:
        Engine(*loaded, 64).begin(ask("word " * 100))
    assert caught.value.kind == "rejected"


def test_a_model_that_cannot_be_loaded_is_fatal(tmp_path):
    with pytest.raises(ProviderError, match="cannot run") as caught:
        asyncio.run(open_model(ModelConfig(provider="local", model=str(tmp_path))).complete(ask("Hello")))
    assert caught.value.kind == "fatal"


def test_the_vision_model_tells_two_pictures_apart_and_a_text_model_says_that_it_cannot(loaded):
    def about(colour):
        Image.new("RGB", (64, 64), colour).save(file := io.BytesIO(), "PNG")
        message = Message(role="user", text="What colour is this <image>?", images=(file.getvalue(),))
        return Request(
            system="", messages=(message,), reply_schema=object_of(answer=one_of(["red", "blue"])), max_tokens=9
        )

    engine = Engine(*weights.load("HuggingFaceTB/SmolVLM-256M-Instruct"))
    replies = complete(engine, [about("blue"), about("red")]) + complete(engine, [about("blue")])
    assert [json.loads(reply.text)["answer"] for reply in replies] == ["blue", "red", "blue"]
    assert replies[1].usage.cache_read_tokens < 64 < replies[2].usage.cache_read_tokens
    with pytest.raises(ProviderError, match="reads no images"):
        Engine(*loaded).begin(about("red"))


@given(st.lists(st.tuples(st.lists(st.integers(0, 2), min_size=1, max_size=6), st.booleans()), max_size=30))
def test_a_slot_that_is_found_always_holds_that_very_prefix(sequences):
    prefixes, holds = Prefixes(10), {}
    for tokens, finishes in sequences:
        prefixes.evict(len(tokens), [])
        path = []
        for length, token in enumerate(tokens, 1):
            if (slot := prefixes.child(path, token)) is None:
                slot = prefixes.add(path, token)
                holds[slot] = tokens[:length]
            assert holds[slot] == tokens[:length]
            path.append(slot)
        if finishes:
            prefixes.touch(path)
