"""Agents written as code, by GEPA's author or in one shot. The code is model-written, so it runs in the sandbox."""

import json

from pydantic import ValidationError

from benchmarks.public.bench import Bench, NoAnswer, Solver
from trinity.core.data import digest
from trinity.core.driver import FREE_TEXT
from trinity.core.errors import Rejected
from trinity.core.model import Request
from trinity.core.prompts import render
from trinity.harness.examples import ExampleBank, SolvedCase
from trinity.harness.formats import JsonFormat
from trinity.harness.hooks import ASKS_PER_STEP
from trinity.harness.host_calls import (
    MAX_ASK_TOKENS,
    MAX_EXAMPLES,
    MODULE_ASKS_PER_STEP,
    SEARCHES_PER_CALL,
    ModuleServices,
    chat_of,
)
from trinity.sandbox.cells import SandboxFault

#: It follows the agent's code, and makes a module of it. The chat travels as JSON, for `_request` to read.
_AS_MODULE = """

def run(inputs, carry):
    import json

    def llm(prompt, system="", schema=None, max_tokens=None):
        return inputs["ask"](json.dumps([system, prompt]), schema, max_tokens)

    def similar(text, most=5):
        found = inputs["examples"](text, most)
        return [{name: row[name] for name in ("text", "answer", "similarity")} for row in found]

    return solve(inputs["text"], inputs["schema"], llm, similar, inputs["rows"]), None
"""
SANDBOX_SECONDS = 10


def seed_code(bench: Bench) -> str:
    """It sends the bare agent's request."""
    return render(__package__, "seed", system=repr(bench.settings.system_prompt), free=bench.task.schema == FREE_TEXT)


def code_background(bench: Bench) -> str:
    """All that the author is told of the task and of the interface."""
    limits = {
        "calls": MODULE_ASKS_PER_STEP + ASKS_PER_STEP,
        "tokens": MAX_ASK_TOKENS,
        "searches": SEARCHES_PER_CALL,
        "examples": MAX_EXAMPLES,
        "seconds": SANDBOX_SECONDS,
    }
    return render(__package__, "code", bench=bench, limits=limits)


def bank_of(bench: Bench) -> ExampleBank:
    rows = bench.task.training
    return ExampleBank(cases=tuple(SolvedCase(case=row.id, text=row.text, answer=row.answer) for row in rows))


def coded(bench: Bench, source: str, bank: ExampleBank) -> Solver:
    async def solve(row, complete):
        async def ask(question):
            format_ = None if question.reply_schema in (None, FREE_TEXT) else JsonFormat(question.reply_schema, {})
            try:
                reply = await complete(_request(question, format_, bench.settings.max_tokens))
            except Rejected as rejection:
                raise NoAnswer(f"the model rejected a request: {rejection}") from None
            try:
                return format_.read(reply, module_calls=0)[0] if format_ else reply.text.strip()
            except ValueError:
                return None

        services = ModuleServices(bank, row.id)
        # A harness has its agent's own calls on top of those of its modules, so code gets as many.
        services.ask, services.asks_in_step = ask, -ASKS_PER_STEP
        rows = [{"text": each.text, "answer": each.answer} for each in bank.cases if each.case != row.id]
        inputs = {"text": row.text, "schema": bench.task.schema, "rows": rows, "ask": None, "examples": None}
        try:
            async with bench.sandbox.cell() as cell:
                return (await services.run(cell, source + _AS_MODULE, inputs, None))[0]
        except SandboxFault as fault:
            raise NoAnswer(f"the code {fault}") from None

    return Solver(digest(["code", source]), solve)


def _request(question, format_: JsonFormat | None, max_tokens: int) -> Request:
    try:
        system, prompt = json.loads(question.prompt)
        turns = [prompt] if isinstance(prompt, str) else prompt
        if not isinstance(turns, list) or len(turns) % 2 == 0:
            raise TypeError
        return Request(
            system=system.strip(),
            messages=chat_of([text if place % 2 else text.strip() for place, text in enumerate(turns)]),
            reply_schema=format_ and format_.reply_schema(may_call_modules=False),
            max_tokens=question.max_tokens or max_tokens,
        )
    except (AttributeError, TypeError, ValidationError, ValueError):
        raise NoAnswer("llm takes a text or an odd number of texts as its prompt, and a text as its system") from None
