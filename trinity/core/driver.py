"""The interface between Trinity and an environment."""

import base64
import dataclasses
import io
import random
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Self

from pydantic import Field, JsonValue, StrictBytes, field_validator, model_validator

from trinity.core.data import JsonObject, Record, canonical, digest, seed_for
from trinity.core.errors import TrinityError

MAX_TEXT_CHARS = 1_000_000
#: The action schema of a reply in the actor's own words, which is not asked for as JSON.
FREE_TEXT: JsonObject = {"type": "string", "contentMediaType": "text/plain"}
#: The key under which an instance may name its stratum. Every pool gets the strata in the same proportions.
STRATUM = "_stratum"
_PNG, _JPEG = b"\x89PNG\r\n\x1a\n", b"\xff\xd8\xff"
_DATA_URL = re.compile(r"data:image/\w+;base64,")


def media_type(image: bytes) -> Literal["image/png", "image/jpeg"]:
    if image.startswith(_PNG):
        return "image/png"
    if image.startswith(_JPEG):
        return "image/jpeg"
    raise ValueError("an image must be the bytes of a PNG or JPEG file")


def png(picture: Any) -> bytes:
    """Encode a Pillow image or an array of pixels as PNG."""
    from PIL import Image  # It is slow to import, and most drivers have no images.

    (picture if isinstance(picture, Image.Image) else Image.fromarray(picture)).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def data_url(image: bytes) -> str:
    return f"data:{media_type(image)};base64,{base64.b64encode(image).decode()}"


def is_data_url(value: object) -> bool:
    return isinstance(value, str) and _DATA_URL.match(value) is not None


def image_in(url: str) -> bytes:
    """Decode an image's data URL. Raises ValueError for any other text."""
    if not is_data_url(url):
        raise ValueError("an image must be given whole, and not by its name")
    return base64.b64decode(url.partition(",")[2])


class Observation(Record):
    """Everything that the actor and its modules may know."""

    text: str = Field(default="", max_length=MAX_TEXT_CHARS)
    images: Sequence[StrictBytes] = ()
    data: JsonValue = None

    @field_validator("images")
    @classmethod
    def _known_formats(cls, images: Sequence[bytes]) -> tuple[bytes, ...]:
        for image in images:
            media_type(image)
        return tuple(images)


class AgentTurn(Record):
    """A reply that holds several tool calls, or text beside one. Its calls come as actions, one a step."""

    text: str
    calls: tuple[JsonValue, ...]
    #: Which of `calls` this step's action is, from 0.
    index: int = 0


@dataclass(kw_only=True)
class Session:
    """One episode in progress. `state` is the driver's own, and never leaves its worker."""

    observation: Observation
    #: May be left out if every action is a tool call.
    action_schema: dict[str, Any] | None = None
    state: Any = None
    #: Each with `name`, `description` and `input_schema`. A call comes as {"tool": name, "arguments": {...}}.
    tools: Sequence[Mapping[str, Any]] = ()
    #: Set before each `step`. None when the action is all that the agent said.
    agent_turn: AgentTurn | None = None


class Receipt(Record):
    """The result of one action."""

    observation: Observation
    done: bool = False
    success: bool = False
    cost: float = Field(default=1.0, ge=0)
    score: float | None = None
    reward: float | None = None
    action_schema: JsonObject | None = None
    feedback: str | None = Field(default=None, max_length=MAX_TEXT_CHARS)

    @model_validator(mode="after")
    def _success_needs_done(self) -> Self:
        if self.success and not self.done:
            raise ValueError("success=True needs done=True")
        return self


class Axis(Record):
    """One way in which a world gets harder. `levels` run from easy to hard."""

    name: str = Field(min_length=1)
    levels: Sequence[int | float | str | bool] = Field(min_length=2)
    description: str = ""


class Route(Record):
    """Actions for an audit to play: a solution and a detour must win, a wrong route must not."""

    kind: Literal["solution", "wrong", "detour"]
    actions: Sequence[JsonValue] = Field(min_length=1)


class QuestionMessage(Record):
    role: Literal["user", "assistant"]
    content: str = Field(max_length=MAX_TEXT_CHARS)


class Question(Record):
    """A driver's request to the model in the role `environment`."""

    messages: tuple[QuestionMessage, ...] = Field(min_length=1)
    system: str = ""
    reply_schema: JsonObject | None = None
    max_tokens: int = Field(default=1024, ge=1, le=100_000)


@dataclass(frozen=True)
class ModelAccess:
    """The `llm` that the user's own agent gets. The OpenAI and the Anthropic SDKs both take this `base_url`."""

    base_url: str
    api_key: str = dataclasses.field(repr=False)
    model: str
    #: The same three for a simulated user or a judge, whose calls no harness changes. It has none of its own.
    environment: "ModelAccess | None" = None


class Driver:
    """Subclass this and write `reset` and `step`. A *world* is a task's options, or a variant of them."""

    #: True lets one worker process serve many episodes in turn. All state must then live in the session.
    shares_process: ClassVar[bool] = False
    #: Sends a question to the host. The worker sets it, for all drivers.
    _host: ClassVar[Callable[[Question], Any] | None] = None

    def __init__(self, options: Mapping[str, Any] | None = None) -> None:
        self.options = dict(options or {})

    def reset(self, world: dict[str, Any], instance: dict[str, Any] | None = None) -> Session:
        raise NotImplementedError(f"{type(self).__name__} must define reset(self, world, instance=None)")

    def step(self, session: Session, action: Any) -> Receipt:
        raise NotImplementedError(f"{type(self).__name__} must define step(self, session, action)")

    def ask(
        self,
        prompt: str | Sequence[Mapping[str, str]],
        *,
        system: str = "",
        schema: dict[str, Any] | None = None,
        max_tokens: int = 1024,
    ) -> Any:
        """Ask the model in the role `environment`, within the cap. Returns its text, or JSON that fits `schema`.

        `prompt` is a text, or messages with `role` and `content`. Outside an episode, a stand-in answers.
        """
        if Driver._host is None:
            raise TrinityError("self.ask needs a host: it works in a run, in a check and in trinity.testing.")
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        fields = {"messages": messages, "system": system, "reply_schema": schema, "max_tokens": max_tokens}
        return Driver._host(Question.model_validate(fields))

    def close(self, session: Session) -> None:
        """Release what an episode held. Called once for each session, however it ended."""

    def fingerprint(self) -> str:
        """Identify what the behaviour depends on besides the driver's source, such as a data set's version."""
        return ""

    def load_benchmark(self, world: dict[str, Any]) -> Sequence[dict[str, Any]] | None:
        """All the cases of a finite task, as JSON objects. None means endless seeds."""
        return None

    def instance_manifest(self, world: dict[str, Any], count: int, seed: int) -> Sequence[dict[str, Any]]:
        """Up to `count` instances, in no meaningful order. Asking for more must keep the first ones."""
        if (cases := self.load_benchmark(world)) is None:
            return [{"seed": seed_for(seed, index)} for index in range(count)]
        return sorted(cases, key=lambda case: digest([seed, case]))[:count]

    def initial_state(self, world: dict[str, Any], instance: dict[str, Any]) -> JsonValue:
        """Return the state that identifies an instance. Instances with equal initial states are one case."""
        session = self.reset(world, instance)
        try:
            return [session.observation.as_json(), session.action_schema, _comparable(session.state, 12)]
        finally:
            self.close(session)

    def _contents(self, cases: Sequence[dict[str, Any]]) -> Sequence[dict[str, Any]]:
        """The content of each listed case, which is compared to find repeats."""
        return cases

    def reference_answer(self, world: dict[str, Any], instance: dict[str, Any]) -> JsonValue:
        """The action that wins this instance, or None. The answers of practice cases serve as examples."""
        return None

    def full_instance(self, world: dict[str, Any], instance: dict[str, Any]) -> dict[str, Any]:
        """The instance with all that defines its case, in place of a row number or an id. `reset` must take it too.

        The Creator writes new cases in this form.
        """
        return instance

    def design_contract(self, world: dict[str, Any]) -> Sequence[Axis]:
        """The difficulty axes on which the Creator may tune this world."""
        return ()

    def build_contract(self, world: dict[str, Any]) -> str:
        """The rules that a coded world for this task must follow, in prose for its designer, writer and reviewer."""
        return ""

    def validate_design(self, world: dict[str, Any], design: dict[str, Any]) -> Sequence[str]:
        """Reasons why a design, which holds one level for each axis, cannot be built."""
        return ()

    def materialize(self, world: dict[str, Any], design: dict[str, Any]) -> dict[str, Any]:
        """The world that a design stands for."""
        return {**world, **design}

    def inspect(self, world: dict[str, Any], plays: list[dict[str, Any]]) -> Sequence[str]:
        """Reasons to refuse a built world, tuned or coded, given its audit routes as the host played them."""
        return ()

    def creator_audit_plan(self, world: dict[str, Any], instance: dict[str, Any]) -> Sequence[Route]:
        """Routes through one instance, which the host plays to audit a world. No model or module sees them."""
        return ()


def _comparable(state: Any, depth: int) -> JsonValue:
    """The part of a driver's state that is equal across processes. Case ids hash it, so it must not change."""
    if state is None or isinstance(state, bool | int | str):
        return state
    if isinstance(state, float | bytes):
        return repr(state)
    if isinstance(state, random.Random):
        return digest(state.getstate())
    if depth == 0:
        return None
    if isinstance(state, Mapping):
        return {canonical(_comparable(key, depth - 1)): _comparable(item, depth - 1) for key, item in state.items()}
    if isinstance(state, list | tuple):
        return [_comparable(item, depth - 1) for item in state]
    if isinstance(state, set | frozenset):
        return sorted((_comparable(item, depth - 1) for item in state), key=canonical)
    if dataclasses.is_dataclass(state):
        return [_comparable(getattr(state, field.name), depth - 1) for field in dataclasses.fields(state)]
    if hasattr(state, "tolist"):
        return _comparable(state.tolist(), depth - 1)
    return type(state).__name__
