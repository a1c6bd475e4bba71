"""The actor with its memo, and the mailboxes of authors."""

from collections.abc import Callable
from pathlib import Path

from benchmarks.public.plan import ActorPlan
from benchmarks.public.store import Store
from trinity.core.data import compact, sha256
from trinity.core.model import Reply, Request, Usage
from trinity.models.local import Batcher
from trinity.models.mailbox import MailboxModel

#: Room for the prompts of all arms at once. For SmolLM2-1.7B it takes up to 4.8 GB.
_SLOTS = 24_576
Count = Callable[[str], int]


def embedded_actor(plan: ActorPlan) -> Batcher:
    """It loads at its first request, and all arms and tasks share its batches."""

    def load():
        from benchmarks.public.int8 import quantise
        from trinity.models.local import engine, weights

        network, tokenizer = weights.load(plan.model, packed=not plan.int8)
        if plan.int8 and network.device.type == "cpu":
            quantise(network, _SLOTS)
        return engine.Engine(network, tokenizer, _SLOTS)

    return Batcher(plan.model, load)


def token_counter(plan: ActorPlan) -> Count:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(plan.model)
    return lambda text: len(tokenizer.encode(text, add_special_tokens=False, verbose=False))


def texts_of(request: Request) -> list[str]:
    return [request.system, *(message.text for message in request.messages)]


def tokens_of(reply: Reply) -> int:
    return reply.usage.input_tokens + reply.usage.output_tokens if reply.usage else 0


class Memo:
    """The actor is greedy, so a request is answered once. The reply keeps its usage, which each arm is charged."""

    def __init__(self, model, file: Path):
        self._model, self._replies = model, Store(file)

    async def complete(self, request: Request) -> Reply:
        async def ask():
            return (await self._model.complete(request)).as_json()

        # The keys of the schema stay in their order, which decides the order of the reply's fields.
        turns = [[message.role, message.text] for message in request.messages]
        key = sha256(compact([request.system, turns, request.reply_schema, request.max_tokens]).encode())
        return Reply.model_validate(await self._replies.once(key, ask))

    async def close(self) -> None:
        """Whoever made the model closes it."""


class CountedMailbox(MailboxModel):
    """A mailbox gives no counts, so each request, its schema and its reply are counted with the actor's tokenizer."""

    def __init__(self, folder: Path, count: Count):
        super().__init__(folder, lambda text: print(text, flush=True))
        self._count = count

    async def complete(self, request: Request) -> Reply:
        reply = await super().complete(request)
        read = texts_of(request) + ([compact(request.reply_schema)] if request.reply_schema else [])
        usage = Usage(input_tokens=sum(map(self._count, read)), output_tokens=self._count(reply.text))
        return reply.model_copy(update={"usage": usage})
