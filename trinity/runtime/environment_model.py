"""The model behind a driver's `self.ask`, for one episode."""

from pydantic import JsonValue

from trinity.core.data import compact
from trinity.core.driver import Question
from trinity.core.errors import TechnicalFailure
from trinity.core.model import Message, Request
from trinity.core.prompts import render
from trinity.core.schemas import definitions_of, object_of
from trinity.runtime.calls import Call
from trinity.runtime.journal import Address

_ASKS = 2


class EnvironmentModel:
    def __init__(self, call: Call, scope: Address) -> None:
        self._call, self._scope = call, scope
        self.calls = 0

    async def __call__(self, question: Question) -> JsonValue:
        """A reply that cannot be used is a technical failure: a broken judge must not decide a score."""
        messages = tuple(Message(role=said.role, text=said.content) for said in question.messages)
        system, schema = question.system, question.reply_schema
        if schema is not None:
            schema = object_of(answer=schema) | definitions_of(schema)
            system = render(__package__, "environment", system=system, schema=compact(schema))
        request = Request(system=system, messages=messages, reply_schema=schema, max_tokens=question.max_tokens)
        for _ in range(_ASKS):
            self.calls += 1
            reply = await self._call(self._scope.at(role="environment", ask=self.calls), "environment", request)
            try:
                answer: JsonValue = reply.whole_text() if schema is None else reply.read(schema)["answer"]
                return answer
            except ValueError as error:
                problem = error
            if schema is None:
                break
            request = request.after(reply, render(__package__, "again", problem=problem, schema=compact(schema)))
        raise TechnicalFailure(f"the environment model gave no usable reply to self.ask: {problem}")
