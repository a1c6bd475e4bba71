"""Playing generated cases in the real environment: along the Creator's solution, and blind, by a reviewer."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Annotated

from pydantic import JsonValue

from trinity.adapters.playable import Case
from trinity.core.concurrency import together
from trinity.core.data import JsonObject, compact, legible, parse_json
from trinity.core.driver import Observation
from trinity.core.errors import TechnicalFailure
from trinity.core.model import Address
from trinity.core.prompts import render
from trinity.core.schemas import violation
from trinity.core.text import clip
from trinity.harness.examples import SolvedCase
from trinity.harness.module import Harness
from trinity.models.structured import AuthorReply, sized
from trinity.runtime.evaluate import evaluate
from trinity.runtime.loop import EnvironmentModel
from trinity.runtime.player import EpisodeSpec
from trinity.stages.analyse import CHARS_PER_TOKEN
from trinity.stages.train.worlds.creator import WorldRequest

_SOLVED_CHARS, _SAID_CHARS = 4000, 200
#: The most tokens that a reviewer's reply is taken to need for one case.
_REPLY_TOKENS = 64


class BlindAction(AuthorReply):
    case: int
    action: str


class BlindActions(AuthorReply):
    working: str
    actions: Annotated[list[BlindAction], sized(0, "cases")]


@dataclass(frozen=True)
class CaseState:
    """The state of a case after some actions."""

    case: Case
    #: The first observation, and one after each action.
    observations: Sequence[Observation] = ()
    actions: Sequence[JsonValue] = ()
    action_schema: JsonObject = field(default_factory=dict)
    won: bool = False
    #: Why it can no longer be won.
    problem: str | None = None

    @property
    def goes_on(self) -> bool:
        return not self.won and self.problem is None

    def as_example(self) -> SolvedCase:
        text, (*before, last) = self.observations[0].text[:_SOLVED_CHARS], self.actions
        return SolvedCase(case=self.case.id, text=text, answer=last, before=tuple(before), model_written=True)


async def advance(request: WorldRequest, address: Address, case: Case, actions: Sequence[JsonValue]) -> CaseState:
    """Play actions from the case's start. What the driver asks of its model is recorded, and so is paid for once."""
    context, task = request.context, request.task
    asker = EnvironmentModel(context.models.complete, address.at(task=task.id, case=case.id))
    try:
        async with request.driver.session(task.options, case.instance, asker) as session:
            seen = [session.observation]
            for taken, action in enumerate(actions, 1):
                if wrong := violation(action, session.action_schema):
                    return CaseState(case, problem=f"{_said(action)} is no legal action: {wrong}")
                seen.append((receipt := await session.step(action)).observation)
                if receipt.success:
                    return CaseState(case, seen, actions[:taken], won=True)
                if receipt.done or taken == task.action_budget:
                    why = clip(receipt.feedback or "", _SAID_CHARS) if receipt.done else "The action budget ran out."
                    return CaseState(case, problem=f"{_said([*actions[:taken]])} loses. {why}".strip())
            return CaseState(case, seen, actions, session.action_schema)
    except TechnicalFailure as failure:
        return CaseState(case, problem=clip(str(failure), _SAID_CHARS))


@dataclass(frozen=True)
class BlindSolver:
    """A reviewer who solves cases in a fresh context, and sees only what the agent would."""

    request: WorldRequest
    address: Address
    #: Solved practice cases, which show the task's conventions.
    solved: Sequence[SolvedCase]

    async def solve(self, cases: Sequence[Case]) -> list[CaseState]:
        if self.request.task.has_own_agent:
            return await self._through_own_agent(cases)
        plays = {case.id: await advance(self.request, self.address, case, ()) for case in cases}
        # All cases take a step together, so that the prompt and the tools are paid for once a step.
        for step in itertools.count(1):
            if not (waiting := [each for each in plays.values() if each.goes_on]):
                break
            parts = enumerate(self._parts(waiting), 1)
            for moved in await together(self._step(self.address.at(step=step, part=n), part) for n, part in parts):
                plays |= {each.case.id: each for each in moved}
        return [*plays.values()]

    async def _through_own_agent(self, cases: Sequence[Case]) -> list[CaseState]:
        """The user's own agent plays each case, with the reviewer's model in place of its own."""
        specs = (EpisodeSpec(self.request.task, "world", case, played_by="reviewer") for case in cases)
        return [
            CaseState(
                each.case,
                [Observation(text=step.observation.text) for step in each.steps],
                [step.decision.action for step in each.steps],
                won=True,
            )
            if each.won and each.steps
            else CaseState(each.case, problem=clip(each.last.text if each.last else each.reason, _SAID_CHARS))
            for each in await evaluate(self.request.context, self.address, Harness(), specs)
        ]

    def _parts(self, plays: Sequence[CaseState]) -> Iterator[list[CaseState]]:
        """Split the cases into requests that keep to the limits on reading, writing and images."""
        project, part = self.request.context.project, list[CaseState]()
        limits = project.authoring
        for play in plays:
            seen = [each for one in [*part, play] for each in one.observations]
            if part and (
                sum(len(each.text) + len(legible(each.data)) for each in seen) > limits.reading_tokens * CHARS_PER_TOKEN
                or sum(len(each.images) for each in seen) > project.images_for("reviewer")
                or len(part) * _REPLY_TOKENS >= limits.max_tokens
            ):
                yield part
                part = []
            part.append(play)
        yield part

    async def _step(self, address: Address, plays: Sequence[CaseState]) -> list[CaseState]:
        """Ask for the next action in each case, and take it. Lines and schemas that cases share are shown once."""
        openings = [each.observations[0].text.splitlines() for each in plays]
        shared = [line for line in openings[0] if len(plays) > 1 and all(line in each for each in openings)]
        schemas = [*dict.fromkeys(compact(each.action_schema) for each in plays)]
        pictures = [image for play in plays for seen in play.observations for image in seen.images]
        numbers = itertools.count(1)

        def shown(seen: Observation) -> str:
            text = "\n".join(line for line in seen.text.splitlines() if line not in shared)
            data = "" if seen.data is None else legible(seen.data)
            return " ".join(
                filter(None, [text and legible(text), data, *(f"(image {next(numbers)})" for _ in seen.images)])
            )

        cases = [
            {
                "steps": [*zip(map(shown, play.observations), [*map(legible, play.actions), None], strict=True)],
                "schema": schemas.index(compact(play.action_schema)) + 1,
            }
            for play in plays
        ]
        prompt = render(
            __package__,
            "solve",
            request=self.request,
            solved=self.solved,
            pictured=bool(pictures),
            shared=shared,
            schemas=schemas,
            cases=cases,
        )
        context, wanted = self.request.context, BlindActions.within(cases=len(plays))
        images = pictures[: context.project.images_for("reviewer")]
        answer = await context.authors.ask(address, "reviewer", prompt, wanted, images=images, may_miss=True)
        chosen = {each.case: each.action for each in answer.actions} if answer else {}
        return await together(self._take(play, chosen.get(number, "")) for number, play in enumerate(plays, 1))

    async def _take(self, play: CaseState, text: str) -> CaseState:
        if not text:
            return CaseState(play.case, problem="it found no one right action")
        actions = [*play.actions, _read_action(text, play.action_schema)]
        return await advance(self.request, self.address, play.case, actions)


def _read_action(text: str, schema: JsonObject) -> JsonValue:
    """Parse an action as JSON. One that is a string may come without its quotes."""
    try:
        action: JsonValue = parse_json(text)
    except ValueError:
        return text
    return text if violation(action, schema) and not violation(text, schema) else action


def _said(action: JsonValue) -> str:
    return clip(legible(action), _SAID_CHARS)
