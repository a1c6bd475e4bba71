"""A module's question as a request to the actor."""

from collections.abc import Sequence

from pydantic import JsonValue

from trinity.core.data import compact
from trinity.core.messages import Message
from trinity.core.model import Complete, Reply, Request
from trinity.core.prompts import render
from trinity.harness.asking import ModuleQuestion
from trinity.harness.formats import Format, JsonFormat, Query


async def put_to_actor(model: Complete, step: Request, actions: Format, question: ModuleQuestion) -> JsonValue:
    """Ask beside the episode, which never sees the exchange. `step` is the request for this step's action.

    Returns text, or a value that fits the question's schema, or None if the reply does not fit.
    """
    assert step.turn is not None
    schema, continues = question.reply_schema, not question.stands_alone
    for_action = continues and schema == step.turn.action_schema
    format_ = actions if for_action else None if schema is None else JsonFormat(schema, {})
    changes = {
        "messages": _messages(step, question, for_action=for_action),
        "reply_schema": format_.reply_schema(modules_open=False) if format_ else None,
        "max_tokens": question.max_tokens or step.max_tokens,
        "fixed_limit": step.fixed_limit and not question.max_tokens,
        "turn": step.turn.model_copy(update={"aside": True}),
    }
    reply = await model(
        step.model_copy(update=changes | ({} if continues else {"system": question.system, "tools": ()}))
    )
    if format_ is None:
        return reply.answer.strip()
    try:
        answer = format_.read(reply, module_calls=0)[0]
    except ValueError:
        return None
    assert not isinstance(answer, Query)
    return answer


def _messages(step: Request, question: ModuleQuestion, *, for_action: bool) -> tuple[Message, ...]:
    if isinstance(question.prompt, list):
        return chat_of(question.prompt)
    prompt = render(
        __package__,
        "ask",
        prompt=question.prompt,
        schema=None if for_action or question.reply_schema is None else compact(question.reply_schema),
        calls_tools=not question.fresh and step.tools and not for_action,
    )
    if question.fresh:
        return (Message.user(prompt),)
    *earlier, last = step.messages
    # Added to the last message, so that the provider's cache of the episode serves this request too.
    return (*earlier, last.with_texts([*last.texts[:-1], f"{last.texts[-1].rstrip()}\n\n{prompt}"]))


def chat_of(turns: Sequence[str]) -> tuple[Message, ...]:
    """The user's and the model's turns, in alternation."""
    return tuple(
        Message.assistant(Reply.of(text)) if place % 2 else Message.user(text) for place, text in enumerate(turns)
    )
