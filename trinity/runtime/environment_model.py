"""The model behind a driver's `self.ask`, for one episode."""

from operator import itemgetter

from pydantic import JsonValue

from trinity.core.data import compact
from trinity.core.driver import Question
from trinity.core.errors import TechnicalFailure
from trinity.core.messages import Message, Text
from trinity.core.model import Reply, Request
from trinity.core.prompts import render
from trinity.core.schemas import definitions_of, object_of
from trinity.models.structured import ReplyFormat, ask_for
from trinity.runtime.calls import Call
from trinity.runtime.journal import Address


class EnvironmentModel:
    def __init__(self, call: Call, scope: Address) -> None:
        self._call, self._scope = call, scope
        self.calls = 0

    async def __call__(self, question: Question) -> JsonValue:
        """Answer a driver's question. An unusable reply is a technical failure, so a broken judge decides no score."""
        messages = tuple(Message(role=said.role, parts=(Text(text=said.content),)) for said in question.messages)
        request = Request(system=question.system, messages=messages, max_tokens=question.max_tokens)
        try:
            if question.reply_schema is None:
                return (await self._complete(request)).whole_text()
            schema = object_of(answer=question.reply_schema) | definitions_of(question.reply_schema)
            system = render(__package__, "environment", system=question.system, schema=compact(schema))
            wanted = ReplyFormat[JsonValue](schema, itemgetter("answer"))
            return await ask_for(wanted, self._complete, request.model_copy(update={"system": system}))
        except ValueError as problem:
            raise TechnicalFailure(f"the environment model gave no usable reply to self.ask: {problem}") from None

    async def _complete(self, request: Request) -> Reply:
        self.calls += 1
        return await self._call(self._scope.at(role="environment", ask=self.calls), "environment", request)
