"""The interface between Trinity and a model."""

from typing import Annotated, Any, Literal, Protocol

from pydantic import Field, JsonValue

from trinity.core.data import JsonObject, Record
from trinity.core.driver import Observation
from trinity.core.schemas import read_object
from trinity.core.tools import Tool, ToolCall

Role = Literal["actor", "author", "reviewer", "searcher", "environment"]
#: A server's word for a count. A larger one would break the sums.
Tally = Annotated[int, Field(ge=0, le=10**12)]
#: Why a request led to no whole reply.
REFUSED, CUT_OFF, REJECTED = "the model refused", "the reply was cut off at max_tokens", "the request was rejected"


class Message(Record):
    role: Literal["user", "assistant"]
    text: str
    images: tuple[bytes, ...] = ()
    #: For an assistant's turn: the `Reply.thinking` that came with it, which has to go back unchanged.
    thinking: tuple[JsonObject, ...] = ()
    # These two are left out when empty, so that the hashes of recorded requests without them still hold.
    tool_call: ToolCall | None = Field(default=None, exclude_if=lambda call: call is None)
    #: For a user's turn: the id of the tool call whose result it is.
    result_of: str | None = Field(default=None, exclude_if=lambda call: call is None)


class PastStep(Record):
    observation: Observation
    action_schema: JsonObject
    action: JsonValue


class Turn(Record):
    """What an actor's request says in words, as data, for a program that is a whole agent."""

    step: int
    observation: Observation
    action_schema: JsonObject
    notes: tuple[str, ...] = ()
    #: Why its earlier answers in this step were not used.
    refusals: tuple[str, ...] = ()
    #: Only for a team, whose members may have modules that need to catch up.
    earlier: tuple[PastStep, ...] = Field(default=(), exclude_if=lambda steps: not steps)


class Request(Record):
    system: str
    messages: tuple[Message, ...]
    reply_schema: JsonObject | None = None
    max_tokens: int
    turn: Turn | None = None
    #: For a provider with native tool calls. The model calls at most one in a reply.
    tools: tuple[Tool, ...] = ()
    #: How often the model may use its provider's web search.
    searches: int = 0
    #: Where in the run the call is made. It tells equal requests apart, and is the same after a restart.
    address: str = ""

    def after(self, reply: "Reply", text: str) -> "Request":
        """The same request, gone on by its reply and an answer to that."""
        said = Message(role="assistant", text=reply.text, thinking=reply.thinking)
        return self.model_copy(update={"messages": (*self.messages, said, Message(role="user", text=text))})


class Usage(Record):
    """`input_tokens` includes both cache counts, and `output_tokens` includes thinking."""

    input_tokens: Tally
    output_tokens: Tally
    cache_read_tokens: Tally = 0
    cache_write_tokens: Tally = 0
    thinking_tokens: Tally = 0
    searches: Tally = 0


class Reply(Record):
    text: str
    #: "pause" comes only where the request allows searches. The turn goes on when it is sent back.
    stop: Literal["end", "max_tokens", "refusal", "pause"] = "end"
    #: None when the server did not say.
    usage: Usage | None = None
    #: The provider's own blocks: thinking, and where the request allows searches, all of the turn.
    thinking: tuple[JsonObject, ...] = ()
    tool_call: ToolCall | None = Field(default=None, exclude_if=lambda call: call is None)

    def whole_text(self) -> str:
        """Raises ValueError, saying why, if the reply is not whole."""
        if self.stop != "end":
            raise ValueError(REFUSED if self.stop == "refusal" else CUT_OFF)
        return self.text

    def read(self, schema: JsonObject) -> Any:
        """The JSON object in the reply. Raises ValueError, saying why, unless it is whole and fits `schema`."""
        return read_object(self.whole_text(), schema)


class ProviderError(Exception):
    """One attempt at a call failed.

    `kind` says what may help: "transient" a retry, "throttled" patience, "rejected" another request, and "fatal" only
    the user. `maybe_billed` is true when the server may have done the work.
    """

    def __init__(
        self,
        kind: Literal["transient", "throttled", "rejected", "fatal"],
        message: str,
        *,
        maybe_billed: bool = False,
        retry_after: float | None = None,
    ) -> None:
        super().__init__(message)
        self.kind = kind
        self.maybe_billed = maybe_billed
        self.retry_after = retry_after


class Model(Protocol):
    async def complete(self, request: Request) -> Reply:
        """Make one attempt. Raises ProviderError; retries belong to the caller."""

    async def close(self) -> None: ...
