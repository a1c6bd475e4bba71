"""Calls per second of the embedded provider, against transformers and against servers. Loading is not timed.

    python -m benchmarks.embedded recorded RUN CALLS [URL...]
    python -m benchmarks.embedded batches MODEL

`recorded` is for a CPU. RUN is a quickstart's. A seeded sample of its calls is made again in its order: 16 at a time,
as a run makes them, and for plain transformers one at a time. No schema ends a reply of transformers, so it is stopped
at the recorded length. Each URL is a chat-completions server with the same model.

`batches` is for a GPU. It compares the provider with batched `generate` on the work that suits `generate` best: all
prompts have one length, and so have all replies, and prompts share only the chat template's first tokens. MODEL gives
the shape and the tokenizer. The weights are random, so that none are downloaded and no reply ends early.
"""

import asyncio
import json
import random
import re
import statistics
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import torch
import transformers

from trinity.config.model import ModelConfig
from trinity.core.messages import Message
from trinity.core.model import Model, Request
from trinity.models.local.weights import hardware
from trinity.models.providers import open_model

AT_ONCE = 16
WARM_UP = Request(system="", messages=(Message.user("Hello."),), max_tokens=2)
#: For `batches`: the words in a prompt, the tokens in a reply, the batches in a timing, and the timings of each side.
WORDS, NEW_TOKENS, BATCHES, REPEATS = 200, 32, 3, 5
#: Settings for the continuous batching of transformers: the size of a page of its cache, and the tokens in a batch.
BATCHING = [(8, 1024), (16, 256), (16, 1024), (16, 2048), (16, 8192), (64, 512), (256, 512)]
_CALLS = """
SELECT model, payload->'request', output_tokens FROM calls JOIN logged ON address = (payload->>'address')
WHERE kind = 'call' AND outcome = 'replied' ORDER BY ledger, seq
"""


def recorded(run: Path, count: int) -> tuple[str, list[Request], list[int]]:
    from trinity.ledger import query
    from trinity.ledger.journal import Artifacts
    from trinity.ledger.run import stages_in

    folders = [run / stage for stage in stages_in(run)]
    with query.over(folders) as connection:
        calls = connection.execute(_CALLS).fetchall()
    chosen = [calls[index] for index in sorted(random.Random(0).sample(range(len(calls)), count))]
    artifacts, requests = Artifacts(folders), []
    for shape in (json.loads(request) for _, request, _ in chosen):
        turns = [json.loads(artifacts.get(name)) for name in shape["messages"]]
        system = turns.pop(0)["text"] if turns[0]["role"] == "system" else ""
        messages, schema = tuple(map(Message.model_validate, turns)), json.loads(artifacts.get(shape["schema"]))
        requests.append(Request(system=system, messages=messages, reply_schema=schema, max_tokens=shape["max_tokens"]))
    return calls[0][0], requests, [tokens for _, _, tokens in chosen]


async def seconds_for(model: Model, requests: Sequence[Request], at_once: int) -> float:
    waiting = iter(requests)

    async def caller() -> None:
        for request in waiting:
            reply = await model.complete(request)
            assert request.reply_schema or reply.usage.output_tokens == request.max_tokens, "a reply ended early"

    began = time.monotonic()
    await asyncio.gather(*(caller() for _ in range(at_once)))
    return time.monotonic() - began


async def provider(config: ModelConfig, requests: Sequence[Request]) -> float:
    model = open_model(config)
    await model.complete(WARM_UP)
    seconds = await seconds_for(model, requests, AT_ONCE)
    await model.close()
    return seconds


class Transformers:
    """In the number format that is faster on this CPU, as the embedded provider is."""

    def __init__(self, name: str, requests: Sequence[Request], lengths: Sequence[int]) -> None:
        dtype = torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else torch.float32
        self._tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        self._network = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
        self._calls = [*zip(map(self._prompt, requests), lengths, strict=True)]

    def plain(self) -> float:
        self._network.generate(torch.tensor([self._prompt(WARM_UP)]), max_new_tokens=2, do_sample=False)
        began = time.monotonic()
        for prompt, length in self._calls:
            self._network.generate(torch.tensor([prompt]), max_new_tokens=length, do_sample=False)
        return time.monotonic() - began

    def batched(self, page: int, tokens: int) -> float:
        """With shared prefixes, which is its default."""
        batching = transformers.ContinuousBatchingConfig(
            page_size=page, num_blocks=32_768 // page, max_batch_tokens=tokens
        )
        greedy = transformers.GenerationConfig(do_sample=False, eos_token_id=self._tokenizer.eos_token_id)
        with self._network.continuous_batching_context_manager(greedy, continuous_batching_config=batching) as manager:
            manager.add_request(self._prompt(WARM_UP), max_new_tokens=2)
            manager.get_result(timeout=600)
            began = time.monotonic()
            for place in range(len(self._calls) + AT_ONCE):
                if place >= AT_ONCE:
                    result = manager.get_result(timeout=600)
                    assert result.is_finished() and result.error is None, result.error
                for prompt, length in self._calls[place : place + 1]:
                    manager.add_request(prompt, max_new_tokens=length)
            return time.monotonic() - began

    def _prompt(self, request: Request) -> list[int]:
        turns = [{"role": "system", "content": request.system}] * bool(request.system)
        turns += [{"role": message.role, "content": message.text} for message in request.messages]
        return self._tokenizer.apply_chat_template(turns, add_generation_prompt=True)["input_ids"]


def compare_recorded(run: Path, count: int, urls: Sequence[str]) -> None:
    name, requests, lengths = recorded(run, count)
    rival = Transformers(name, requests, lengths)
    base = rival.plain()

    def report(label: str, seconds: float) -> None:
        print(f"{label}: {count / seconds:.2f} calls a second, {base / seconds:.1f} times as many as plain", flush=True)

    report("plain transformers", base)
    for page, tokens in BATCHING:
        report(f"continuous batching, pages of {page}, batches of {tokens}", rival.batched(page, tokens))
    configs = {"embedded": ModelConfig(provider="local", model=name)}
    configs |= {url: ModelConfig(provider="openai", model=name, base_url=url, temperature=0.0) for url in urls}
    for label, config in configs.items():
        report(label, asyncio.run(provider(config, requests)))


async def compare_batches(name: str, folder: str) -> None:
    torch.manual_seed(0)
    torch.backends.cuda.enable_cudnn_sdp(False)  # As in the provider. With it, `generate` is slower too.
    (device, dtype), chance = hardware(), random.Random(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    network = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(name), dtype=dtype)
    network.get_output_embeddings().weight.data[tokenizer.eos_token_id] = 0  # It is then never the likeliest token.
    network.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    network, model = network.to(device).eval(), open_model(ModelConfig(provider="local", model=folder))
    words = sorted(token[1:] for token in tokenizer.get_vocab() if re.fullmatch("Ġ[a-z]{4,}", token))
    words = [word for word in words if len(tokenizer.tokenize(f" {word}")) == 1]

    def new_requests(count: int) -> list[Request]:
        texts = ("Repeat: " + " ".join(chance.choices(words, k=WORDS)) for _ in range(count))
        return [Request(system="", messages=(Message.user(text),), max_tokens=NEW_TOKENS) for text in texts]

    def generate(requests: Sequence[Request], at_once: int) -> float:
        began = time.monotonic()
        for start in range(0, len(requests), at_once):
            chats = [[{"role": "user", "content": each.messages[0].text}] for each in requests[start : start + at_once]]
            prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_tensors="pt").to(device)
            with torch.inference_mode():
                tokens = network.generate(**prompts, max_new_tokens=NEW_TOKENS, do_sample=False)
            tokenizer.batch_decode(tokens[:, prompts["input_ids"].shape[1] :])
        return time.monotonic() - began

    hardware_name = torch.cuda.get_device_name() if device == "cuda" else "CPU"
    print(f"{hardware_name}, torch {torch.__version__}, transformers {transformers.__version__}")
    for at_once in (16, 64):
        rates: dict[str, list[float]] = {"generate": [], "embedded": []}
        for _ in range(1 + REPEATS):
            requests = new_requests(at_once * BATCHES)
            rates["generate"].append(len(requests) / generate(requests, at_once))
            rates["embedded"].append(len(requests) / await seconds_for(model, requests, at_once))
        for label, (_warm_up, *timed) in rates.items():
            spread = f"{min(timed):.1f} to {max(timed):.1f}"
            print(f"{label}, {at_once} at once: {statistics.median(timed):.1f} calls a second ({spread})", flush=True)
    await model.close()


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["recorded", run, count, *urls]:
            compare_recorded(Path(run), int(count), urls)
        case ["batches", name]:
            with tempfile.TemporaryDirectory() as scratch:
                asyncio.run(compare_batches(name, scratch))
        case _:
            sys.exit(__doc__)
