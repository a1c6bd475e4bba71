"""The frozen model as one episode uses it. This layer lies under the harness, so it sees and counts every call."""

from collections.abc import Awaitable, Callable

from trinity.config.task import AgentConfig
from trinity.core.messages import Image, Message, Part, Text, ToolResult
from trinity.core.model import Reply, Request

DEFAULT_MAX_IMAGES = 16
_LEFT_OUT = "(An image is no longer shown.)\n"
_BLANK = "(No longer shown.)"
#: Sends a request to the model. The two numbers are the step, and the ask within that step.
SendToActor = Callable[[Request, int, int], Awaitable[Reply]]


class OutOfCalls(Exception):
    def __init__(self) -> None:
        super().__init__("the budget of model calls ran out")


class Actor:
    """Enforces the limits on calls, images and text. Requests only grow, and the cache holds, until some is dropped."""

    def __init__(self, send: SendToActor, config: AgentConfig, call_budget: int | None, *, is_team: bool) -> None:
        self._send, self._call_budget, self._is_team = send, call_budget, is_team
        self._max_images, self._context_chars = config.max_images or DEFAULT_MAX_IMAGES, config.context_chars
        #: The last request's messages, as they came and as they were sent.
        self._given: tuple[Message, ...] = ()
        self._shown: list[Message] = []
        self._step = self._asks = self.calls = 0
        #: Input plus output tokens. None once a reply has come without its counts.
        self.tokens: int | None = 0

    async def complete(self, request: Request) -> Reply:
        """Send one request and count it. Raises OutOfCalls, and whatever sending raises."""
        turn = request.turn
        assert turn is not None
        if self._call_budget is not None and self.calls >= self._call_budget:
            raise OutOfCalls
        if request.messages[: len(self._given)] != self._given:
            self._shown = []
        self._given = request.messages
        for message in request.messages[len(self._shown) :]:
            self._show(message)
        self._step, self._asks = turn.step, self._asks + 1 if turn.step == self._step else 1
        turn = turn if self._is_team or not turn.earlier else turn.model_copy(update={"earlier": ()})
        changes = {
            "system": request.system.strip(),
            "messages": tuple(self._shown),
            "turn": None if turn.aside else turn,
        }
        reply = await self._send(request.model_copy(update=changes), self._step, self._asks)
        self.calls += 1
        used = reply.usage.input_tokens + reply.usage.output_tokens if reply.usage else None
        self.tokens = None if self.tokens is None or used is None else self.tokens + used
        return reply

    def _show(self, message: Message) -> None:
        if (new := len(message.images)) and sum(len(each.images) for each in self._shown) + new > self._max_images:
            self._keep_images(max(self._max_images // 2 - new, 0))
        self._shown.append(message.with_parts(map(_stripped, message.parts)) if message.role == "user" else message)
        if self._context_chars and sum(len(each.text) for each in self._shown) > self._context_chars:
            self._keep_text(self._context_chars // 2)

    def _keep_text(self, room: int) -> None:
        """Blank the oldest observations, but for the first and the latest, until `room` characters are left."""
        over, before = sum(len(each.text) for each in self._shown) - room, [*self._shown]
        for place in [place for place, each in enumerate(self._shown) if each.role == "user"][1:-1]:
            if over > 0 and len((message := self._shown[place]).text) > len(_BLANK) * len(message.texts):
                self._shown[place] = message.with_texts([_BLANK] * len(message.texts))
                over -= len(message.text) - len(self._shown[place].text)
        if self._shown != before:
            self._shown = [each.unsigned() for each in self._shown]

    def _keep_images(self, room: int) -> None:
        """Drop all but the latest `room` images. Half are dropped at once, since each cut invalidates the cache."""
        for place, message in reversed([*enumerate(self._shown)]):
            gone = max(len(message.images) - room, 0)
            room -= len(message.images) - gone
            self._shown[place] = message.with_parts(_without_images(message.unsigned(), gone))


def _stripped(part: Part) -> Part:
    return part.model_copy(update={"text": part.text.strip()}) if isinstance(part, Text | ToolResult) else part


def _without_images(message: Message, count: int) -> list[Part]:
    """Its parts without the first `count` images."""
    parts: list[Part] = []
    marks = _LEFT_OUT * count
    for part in message.parts:
        if isinstance(part, ToolResult):
            gone = len(part.images[:count])
            parts.append(part.model_copy(update={"text": _LEFT_OUT * gone + part.text, "images": part.images[gone:]}))
            count -= gone
        elif isinstance(part, Image) and count:
            count -= 1
        else:
            parts.append(Text(text=marks + part.text) if isinstance(part, Text) else part)
    return parts
