"""A cascade asks cheap members first, and a more expensive one only while it does not trust the replies so far.

`Cascade.decide` is a pure function of what the replies show. Fitting (`stages/cost/cascades.py`) repeats its rule on
arrays, to try all thresholds at once, so a change to one needs the same change to the other.
"""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple, Self

from pydantic import Field, model_validator

from trinity.core.concurrency import together
from trinity.core.data import Record
from trinity.core.errors import Rejected
from trinity.core.model import ProviderError, Reply, Request
from trinity.harness.agreement import answer_of
from trinity.harness.members import OWN, Members


class ReplySummary(NamedTuple):
    """All that a cascade knows of one member's reply. The defaults are those of a member that failed."""

    #: Equal for replies that agree. None agrees with nothing.
    answer: str | None = None
    chars: int = 0
    tool_calls: int = 0
    request_chars: int = 0

    @classmethod
    def of(cls, request: Request, reply: Reply | None) -> Self:
        if reply is None:
            return cls()
        asked = len(request.system) + sum(len(message.text) for message in request.messages)
        return cls(answer_of(request, reply), len(reply.as_written), len(reply.tool_calls), asked)


def leading(replies: Sequence[ReplySummary]) -> int | None:
    """The position of the latest reply among those with the most common answer. None if none has an answer."""
    answers = [reply.answer for reply in replies]
    usable = (place for place, answer in enumerate(answers) if answer is not None)
    return max(usable, key=lambda place: (answers.count(answers[place]), place), default=None)


def features_of(replies: Sequence[ReplySummary]) -> list[float]:
    """What a rule decides on: whether each reply agrees with the leading one, each one's length, and four more."""
    leader = ReplySummary() if (place := leading(replies)) is None else replies[place]
    return [
        *(float(reply.answer is not None and reply.answer == leader.answer) for reply in replies),
        # A member that failed counts as one that disagrees. A length of 0 would pass for a short, sure reply.
        *(math.log1p(reply.chars or leader.chars) for reply in replies),
        math.log1p(leader.request_chars),
        math.log1p(len(leader.answer or "")),
        float(leader.tool_calls > 0),
        float(leader.tool_calls),
    ]


class CascadeStep(Record):
    """A member to ask, and the linear rule that then says whether to take the leading reply."""

    member: str
    #: One for each of `features_of` the replies so far. With none the member only votes, and is asked beside the next.
    weights: tuple[float, ...] = ()
    bias: float = 0

    def trusts(self, replies: Sequence[ReplySummary]) -> bool:
        if not self.weights or leading(replies) is None:
            return False
        return sum(each * value for each, value in zip(self.weights, features_of(replies), strict=True)) >= -self.bias


class Cascade(Record):
    kind: Literal["cascade"] = "cascade"
    steps: tuple[CascadeStep, ...] = Field(min_length=1)
    #: The member that answers if no step trusts a reply.
    last: str = OWN

    @model_validator(mode="after")
    def _has_a_weight_for_each_feature(self) -> Self:
        for count, step in enumerate(self.steps, 1):
            if len(step.weights) not in (0, wanted := len(features_of([ReplySummary()] * count))):
                raise ValueError(f"step {count} needs {wanted} weights")
        return self

    @property
    def members(self) -> tuple[str, ...]:
        return (*(step.member for step in self.steps), self.last)

    @property
    def label(self) -> str:
        return ", then ".join(self.members)

    def decide(self, replies: Sequence[ReplySummary]) -> tuple[int, int] | None:
        """Given the first steps' replies, return how many it takes to decide, and the position of the one to take.

        None means that it trusts none of them: the next step follows, or else `last`.
        """
        for count, step in enumerate(self.steps[: len(replies)], 1):
            if step.trusts(replies[:count]) and (place := leading(replies[:count])) is not None:
                return count, place
        return None

    async def answer(self, request: Request, members: Members) -> Reply:
        replies: list[Reply | None] = []
        summaries: list[ReplySummary] = []
        for count in (count for count, step in enumerate(self.steps, 1) if step.weights):
            replies += await together(members.ask(step.member, request) for step in self.steps[len(replies) : count])
            summaries += [ReplySummary.of(request, reply) for reply in replies[len(summaries) :]]
            if (decision := self.decide(summaries)) and (reply := replies[decision[1]]):
                return reply
        try:
            return await members.hand_over(self.last, request)
        except (ProviderError, Rejected):
            # A reply that is in doubt serves the agent better than none.
            if (place := leading(summaries)) is not None and (reply := replies[place]):
                return reply
            raise
