"""What all arms of one task share: its cases, the actor, the sandbox, and one way to play and score a case."""

import asyncio
import contextlib
import dataclasses
import json
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from benchmarks.public.models import Count, CountedMailbox, Memo, tokens_of
from benchmarks.public.plan import Plan
from benchmarks.public.store import Store
from benchmarks.public.tasks import PublicTask, Row
from trinity.config.task import AgentConfig
from trinity.core.concurrency import together
from trinity.core.data import Record, digest
from trinity.core.driver import Observation
from trinity.core.errors import BadInput, Rejected
from trinity.core.files import write_atomically
from trinity.core.model import Complete, ProviderError
from trinity.core.schemas import violation
from trinity.harness.agent import ActorTraits, Agent
from trinity.harness.module import Harness
from trinity.harness.runner import ModuleFault, running

#: How many cases one arm plays at once. Each may hold a sandbox process.
AT_ONCE = 34


class NoAnswer(Exception):
    """The agent crashed, or said nothing that could be used."""


@dataclass(frozen=True)
class Solver:
    #: Equal for solvers that act alike.
    key: str
    #: Takes a row, of which it reads only `text` and `id`, and the actor. Returns an answer, or raises NoAnswer.
    solve: Callable[[Row, Complete], Awaitable[Any]]


class Played(Record):
    answer: Any
    #: None if the case was won.
    mistake: str | None
    tokens: int
    #: The last message of each call to the actor, and its reply.
    calls: list[tuple[str, str]]


class Point(Record):
    """An arm after some training, and how it then did on the sealed cases."""

    arm: str
    #: Of the budget. None for an arm that does not search.
    share: float | None = None
    actor_tokens: int = 0
    episodes: int = 0
    author_tokens: int = 0
    author_requests: int = 0
    #: The prompt, the code, or the names of the modules.
    learnt: str = ""
    #: A remark for the report.
    note: str = ""
    won: dict[str, bool]
    sealed_tokens: dict[str, int]


async def side_by_side(work) -> None:
    """A failure cancels the other work, which may be waiting for a mailbox, and has stored all that it paid for."""
    try:
        async with asyncio.TaskGroup() as group:
            for each in work:
                group.create_task(each)
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None


class OneAtATime:
    """A sandbox whose cells take turns. Its time limit is by the clock, so a crowd would make sound code run out."""

    def __init__(self, sandbox):
        self._sandbox, self._turn = sandbox, asyncio.Lock()

    @contextlib.asynccontextmanager
    async def cell(self):
        async def run(*arguments):
            async with self._turn:
                return await cell.run(*arguments)

        async with self._sandbox.cell() as cell:
            yield SimpleNamespace(run=run)


class Bench:
    def __init__(self, plan: Plan, task: PublicTask, out: Path, actor, count: Count, sandbox: OneAtATime):
        self.plan, self.task, self.count, self.sandbox = plan, task, count, sandbox
        self.settings, self.folder, self._out = plan.tasks[task.name], out / task.name, out
        self._require_same_plan()
        self.actor, self._episodes = Memo(actor, self.folder / "replies.jsonl"), Store(self.folder / "episodes.jsonl")
        self.agent = AgentConfig(system_prompt=self.settings.system_prompt, max_tokens=self.settings.max_tokens)
        self.most_episodes = plan.search.most_passes * len(task.validation)
        self.brief = f"{self.settings.description} {plan.advice}"

    def _require_same_plan(self):
        own = self.plan.model_dump(mode="json", exclude={"arms", "tasks", "transfer_cases"})
        fixed = json.dumps(own | {"task": self.settings.as_json(), "cases": self.task.fingerprint}, indent=1).encode()
        if (file := self.folder / "plan.json").exists() and file.read_bytes() != fixed:
            raise BadInput(f"{self.folder} was begun with another plan or other data, as in {file}. Use a new folder.")
        write_atomically(file, fixed)

    def mailbox(self, arm: str) -> CountedMailbox:
        """Each task and arm has its own, so that no author carries what it learns to another."""
        return CountedMailbox(self._out / "mailbox" / self.task.name / arm, self.count)

    def close_mailbox(self, arm: str) -> None:
        """Tell whoever answers the arm's mailbox that no more requests will come."""
        if (folder := self._out / "mailbox" / self.task.name / arm).exists():
            (folder / "DONE").touch()

    def harnessed(self, harness: Harness, allowance: dict[str, int] | None = None) -> Solver:
        """Trinity's own agent loop. With an `allowance` for each case, it checks its answer until that is used."""

        async def solve(row, complete):
            traits = ActorTraits(step_tokens=allowance[row.id] if allowance else 0)
            async with running(harness, self.sandbox, row.id) as runner:
                agent = Agent(self.agent, runner, complete, traits)
                try:
                    decision = await agent.act(Observation(text=row.text), self.task.schema)
                except ModuleFault as fault:
                    raise NoAnswer(str(fault)) from None
            if decision.problem:
                raise NoAnswer(decision.problem)
            return decision.action

        return Solver(digest([harness.id, allowance]), solve)

    async def play(self, solver: Solver, rows: list[Row], actor=None) -> list[Played]:
        """Episodes with the plan's actor are stored, so a resume sees what the first run saw."""
        slots = asyncio.Semaphore(AT_ONCE)

        async def one(row):
            async def work():
                async with slots:
                    return (await self._episode(solver, row, actor or self.actor)).as_json()

            stored = work() if actor else self._episodes.once(f"{solver.key} {row.id}", work)
            return Played.model_validate(await stored)

        return await together(map(one, rows))

    async def _episode(self, solver: Solver, row: Row, actor) -> Played:
        calls, answer, tokens = [], None, 0

        async def complete(request):
            nonlocal tokens
            try:
                reply = await actor.complete(request.model_copy(update={"address": f"case/{row.id}"}))
            except ProviderError as error:
                raise Rejected(str(error)) if error.kind == "rejected" else error from None
            tokens += tokens_of(reply)
            calls.append((request.messages[-1].text, reply.text))
            return reply

        try:
            answer = await solver.solve(dataclasses.replace(row, answer=None, truth=None), complete)
            if illegal := violation(answer, self.task.schema):
                raise NoAnswer(illegal)
            mistake = self.task.mistake(row.truth, answer)
        except NoAnswer as problem:
            mistake = f"No legal answer: {problem}"
        return Played(answer=answer, mistake=mistake, tokens=tokens, calls=calls)

    async def test(self, arm: str, solver: Solver, actor=None, most: int | None = None, **fields) -> Point:
        """The only place where sealed cases are played."""
        rows = self.task.sealed[:most]
        played = dict(zip((row.id for row in rows), await self.play(solver, rows, actor), strict=True))
        won = {case: each.mistake is None for case, each in played.items()}
        return Point(arm=arm, won=won, sealed_tokens={case: each.tokens for case, each in played.items()}, **fields)
