"""The agent that an author writes at its first attempt, with no search. It has the freedom of GEPA's code mode."""

import random
import re

from benchmarks.public.agent_code import bank_of, code_background, coded, seed_code
from benchmarks.public.bench import Bench, Point
from benchmarks.public.models import tokens_of
from benchmarks.public.plan import ONE_SHOT
from trinity.adapters.playable import STAND_IN, example_of
from trinity.core.data import compact
from trinity.core.messages import Message
from trinity.core.model import Reply, Request
from trinity.core.prompts import render

AUTHOR_TOKENS = 16_384
_ROWS_SHOWN, _ROWS_TRIED, _MOST_REQUESTS = 20, 3, 3
_BLOCK = re.compile(r"```[^\n`]*\n(.*)```", re.S)
_CRASHED = "No legal answer: the code "


class _StandIn:
    async def complete(self, request: Request) -> Reply:
        schema = request.reply_schema
        return Reply.of(compact(example_of(schema, random.Random(0))) if schema else STAND_IN)


async def one_shot_points(bench: Bench) -> list[Point]:
    """Code that crashes against a stand-in for the actor goes back to its author, since a typo would prove nothing."""
    rows, bank, author, replies = bench.task.training, bank_of(bench), bench.mailbox(ONE_SHOT), []
    values = {"background": code_background(bench), "seed": seed_code(bench), "rows": rows[:_ROWS_SHOWN]}
    messages = (Message.user(render(__package__, "one_shot", **values)),)
    request = Request(system="", messages=messages, max_tokens=AUTHOR_TOKENS, address="write")
    for _ in range(_MOST_REQUESTS):
        replies.append(reply := await author.complete(request))
        source = block[1] if (block := _BLOCK.search(reply.text)) else reply.text
        tried = await bench.play(solver := coded(bench, source, bank), rows[:_ROWS_TRIED], _StandIn())
        if not (crashes := [each.mistake for each in tried if (each.mistake or "").startswith(_CRASHED)]):
            break
        problem = crashes[0].removeprefix(_CRASHED)
        request = request.after(reply, f"With a stand-in for the model, the code {problem}\nSend the mended file.")
    bench.close_mailbox(ONE_SHOT)
    spent = {"author_tokens": sum(map(tokens_of, replies)), "author_requests": len(replies)}
    return [await bench.test(ONE_SHOT, solver, learnt=source, **spent)]
