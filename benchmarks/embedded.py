"""Calls per second of the embedded provider, of transformers and of a server, on the same recorded calls.

    python -m benchmarks.embedded RUN CALLS [URL...]

RUN is a quickstart's. A seeded sample of its calls is made again in its order: 16 at a time, as a run makes them, and
for plain transformers one at a time. No schema ends a reply of transformers, so it is stopped at the recorded length.
Each URL is a chat-completions server with the same model. Loading is not timed.
"""

import asyncio
import json
import random
import sys
import time
from collections.abc import Sequence
from pathlib import Path

import torch
import transformers

from trinity.config.model import ModelConfig
from trinity.core.messages import Message
from trinity.core.model import Request
from trinity.ledger import query
from trinity.ledger.journal import Artifacts
from trinity.ledger.run import stages_in
from trinity.models.providers import open_model
from trinity.runtime.calls import PROBE

AT_ONCE = 16
#: Settings for the continuous batching of transformers: the size of a page of its cache, and the tokens in a batch.
BATCHING = [(8, 1024), (16, 256), (16, 1024), (16, 2048), (16, 8192), (64, 512), (256, 512)]
_CALLS = """
SELECT model, payload->'request', output_tokens FROM calls JOIN logged ON address = (payload->>'address')
WHERE kind = 'call' AND outcome = 'replied' ORDER BY ledger, seq
"""


def recorded(run: Path, count: int) -> tuple[str, list[Request], list[int]]:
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


async def provider(config: ModelConfig, requests: Sequence[Request]) -> float:
    model, waiting = open_model(config), iter(requests)

    async def caller() -> None:
        for request in waiting:
            await model.complete(request)

    await model.complete(PROBE)
    began = time.monotonic()
    await asyncio.gather(*(caller() for _ in range(AT_ONCE)))
    seconds = time.monotonic() - began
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
        self._network.generate(torch.tensor([self._prompt(PROBE)]), max_new_tokens=2, do_sample=False)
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
            manager.add_request(self._prompt(PROBE), max_new_tokens=2)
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


def main(run: Path, count: int, urls: Sequence[str]) -> None:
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


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), sys.argv[3:])
