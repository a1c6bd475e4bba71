"""The Conductor is a leader in which a model writes a whole workflow, and the members carry it out."""

import asyncio
import json
from collections.abc import Awaitable, Callable, Sequence
from typing import Self

from trinity.config.team import CONDUCTOR, Roster, SavedConductor
from trinity.core.concurrency import together
from trinity.core.data import JsonObject, Record, compact
from trinity.core.messages import Message
from trinity.core.model import Complete, Reply, Request
from trinity.core.prompts import render
from trinity.core.schemas import list_of, object_of, one_of, read_object, text_of
from trinity.core.text import clip
from trinity.harness.router import likeness
from trinity.harness.teams.crew import Crew

MAX_STEPS, QUESTION_CHARS = 5, 2000
_WRITE_ATTEMPTS = 2


class Workflow(Record):
    """Three equally long lists, which say for each step who works, on what, and which earlier steps it may see."""

    workers: tuple[str, ...]
    #: An empty subtask means final_steps the request as it stands.
    subtasks: tuple[str, ...]
    #: Steps count from 1.
    access: tuple[tuple[int, ...], ...]

    @classmethod
    def of_one(cls, member: str) -> Self:
        return cls(workers=(member,), subtasks=("",), access=((),))

    @property
    def text(self) -> str:
        return json.dumps(self.as_json(), ensure_ascii=False)

    def final_steps(self) -> set[int]:
        """Return the steps whose output may become the answer: the last, and any that a conductor's step may keep."""
        found = [len(self.workers)]
        while self.workers[found[-1] - 1] == CONDUCTOR:
            found.append(max(self.access[found[-1] - 1]))
        return set(found)

    def needed_steps(self) -> set[int]:
        """Return the steps that the answer depends on. Any other would be paid for and never read."""
        found = {len(self.workers)}
        for step in range(len(self.workers), 0, -1):
            found |= {*self.access[step - 1]} if step in found else set()
        return found


def workflow_schema(workers: Sequence[str], chars: int, min_steps: int = 1) -> JsonObject:
    return object_of(
        workers=list_of(one_of(workers), min_steps, MAX_STEPS),
        subtasks=list_of(text_of(chars, 0), min_steps, MAX_STEPS),
        access=list_of(list_of(one_of(range(1, MAX_STEPS)), 0, MAX_STEPS - 1), min_steps, MAX_STEPS),
    )


def read_workflow(text: str, schema: JsonObject, may_check: Callable[[str, str], bool]) -> Workflow:
    """Parse and check a workflow. Raises ValueError, saying why it is malformed."""
    workflow = Workflow.model_validate(read_object(text, schema))
    if not len(workflow.workers) == len(workflow.subtasks) == len(workflow.access):
        raise ValueError("the three lists must be equally long")
    for step, (worker, seen) in enumerate(zip(workflow.workers, workflow.access, strict=True), 1):
        if any(each >= step for each in seen):
            raise ValueError(f"step {step} may see only earlier steps")
        if worker == CONDUCTOR and not seen:
            raise ValueError(f"step {step} is the conductor's, so it must see an earlier step")
        reviewed = workflow.workers[max(seen) - 1] if seen else CONDUCTOR
        if CONDUCTOR not in (worker, reviewed) and not may_check(worker, reviewed):
            raise ValueError(f"in step {step}, {worker} would review the work of its own model")
    return workflow


#: For each earlier step that a step may see: its number, its worker, and its reply, or None if it failed.
EarlierSteps = Sequence[tuple[int, str, Reply | None]]
#: Runs a step that names the conductor, given its place, subtask, earlier steps, and whether it may be the answer.
Recurse = Callable[[tuple[int, ...], str, EarlierSteps, bool], Awaitable[Reply | None]]


async def conduct(conductor: SavedConductor, crew: Crew) -> Reply:
    """Write a workflow and run it. If it is malformed twice or its last step fails, fall back to a single member."""

    async def recurse(place: tuple[int, ...], subtask: str, seen: EarlierSteps, final: bool) -> Reply | None:
        workflow = await _write_workflow(conductor, crew, place, subtask, seen)
        if workflow and workflow.workers and (reply := await _run_workflow(workflow, crew, recurse, place, final)):
            return reply
        return seen[-1][2] if seen else None

    return await recurse((), "", (), True) or await crew.fall_back(MAX_STEPS)


async def follow(workflow: Workflow, crew: Crew) -> Reply:
    """Run a workflow that is already written, and has no step for the conductor."""
    return await _run_workflow(workflow, crew, None, (), final=True) or await crew.fall_back(MAX_STEPS)


async def _run_workflow(
    workflow: Workflow, crew: Crew, recurse: Recurse | None, place: tuple[int, ...], final: bool
) -> Reply | None:
    """Run a workflow. Each step starts once those in its access list have ended, and sees only their outputs."""
    final_steps = workflow.final_steps() if final else set()

    async def take(step: int) -> Reply | None:
        worker, subtask, here = workflow.workers[step - 1], workflow.subtasks[step - 1], (*place, step)
        seen = [(each, workflow.workers[each - 1], await steps[each]) for each in sorted({*workflow.access[step - 1]})]
        if worker == CONDUCTOR and recurse:
            return await recurse(here, subtask, seen, step in final_steps)
        brief = render(__package__, "step", subtask=subtask, seen=seen, final=step in final_steps)
        return await crew.work(here, worker, brief, final=step in final_steps)

    steps: dict[int, asyncio.Task[Reply | None]] = {
        step: asyncio.create_task(take(step)) for step in sorted(workflow.needed_steps())
    }
    return (await together(steps.values()))[-1]


def question_of(request: Request) -> str:
    """Return the part of a request that the conductor reads. The members read all of it."""
    seen = request.turn.observation if request.turn else None
    text = request.messages[-1].text if seen is None else seen.text + ("" if seen.data is None else compact(seen.data))
    return clip(text, QUESTION_CHARS)


def conductor_request(
    conductor: SavedConductor, roster: Roster, question: str, depth: int = 0, subtask: str = "", seen: EarlierSteps = ()
) -> Request:
    """Build the request for a workflow. In a nested one, `subtask` and `seen` are those of the conductor's step."""
    recursive = depth < conductor.recursion
    # The most similar note comes last, next to the request.
    notes = sorted(conductor.notes, key=lambda note: -likeness(question, note.opening))[: conductor.notes_shown][::-1]
    values = {"roster": roster, "recursive": recursive, "most": MAX_STEPS}
    text = render(__package__, "request", notes=notes, question=question, subtask=subtask, seen=seen)
    return Request(
        system=render(__package__, "prompted" if conductor.notes else "trained", **values),
        messages=(Message.user(text),),
        reply_schema=workflow_schema([*roster.names, *[CONDUCTOR] * recursive], roster.aside_chars, int(not depth)),
        max_tokens=conductor.max_tokens,
    )


async def _write_workflow(
    conductor: SavedConductor, crew: Crew, place: tuple[int, ...], subtask: str, seen: EarlierSteps
) -> Workflow | None:
    """Ask the conductor's model for a workflow, and once more if that is malformed. Return None if both are."""
    first = conductor_request(conductor, crew.roster, question_of(crew.request), len(place), subtask, seen)

    async def write(ask: Complete) -> Workflow:
        request, problem = first, ""
        for _ in range(_WRITE_ATTEMPTS):
            reply = await ask(request)
            try:
                return read_workflow(reply.whole_text(), first.reply_schema or {}, crew.roster.may_check)
            except ValueError as error:
                crew.trace["malformed"] = problem = str(error)
            request = request.after(reply, render(__package__, "again", problem=problem))
        raise ValueError(f"the workflow is malformed: {problem}")

    workflow: Workflow | None = await crew.take_turn((*place, 0), CONDUCTOR, conductor.model, "conductor", write)
    if workflow and not place:
        crew.trace["workflow"] = workflow.as_json()
    return workflow
