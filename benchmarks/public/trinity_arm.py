"""Trinity with its defaults. One run gets half of the budget and then the rest, as a user would raise it.

If its tokens run out before its episodes, the point is a copy of it that was ended as by `--finish`.
"""

import asyncio
import contextlib
import shutil
from pathlib import Path

from benchmarks.printed import Printed
from benchmarks.public.agent_code import SANDBOX_SECONDS
from benchmarks.public.bench import Bench, Point
from benchmarks.public.driver import PublicDriver, task_table
from benchmarks.public.models import texts_of, tokens_of
from benchmarks.public.plan import FULL, HALF, TRINITY
from trinity.config.loading import project_from
from trinity.core.errors import LimitReached
from trinity.harness.export import read_export, write_export
from trinity.harness.module import Harness
from trinity.ledger import query
from trinity.ledger.run import stages_in, verified
from trinity.runtime.host import open_host
from trinity.stages.pipeline.exports import export_of
from trinity.stages.pipeline.run import open_run, run_pending

_STAGES = ("discover", "explore", "analyse", "train")
_FOLDERS = {HALF: "half", FULL: "full"}
#: The most that the chat format adds to a message, with the default system prompt of a request that has none.
_FRAME_TOKENS = 32
_SPENT = """
SELECT coalesce(sum(input_tokens + output_tokens) FILTER (role = 'actor'), 0), (SELECT count(*) FROM episodes),
    coalesce(sum(input_tokens + output_tokens) FILTER (role <> 'actor'), 0),
    count(input_tokens) FILTER (role <> 'actor')
FROM calls
"""


async def trinity_points(bench: Bench) -> list[Point]:
    for share in _FOLDERS:
        await _train(bench, share)
    bench.close_mailbox(TRINITY)
    points = []
    for share in _FOLDERS:
        harness, spent = exported(bench, share), _spent(_folder(bench, share) / "run")
        points.append(await bench.test(TRINITY, bench.harnessed(harness), share=share, learnt=harness.label, **spent))
    return points


def exported(bench: Bench, share: float = FULL) -> Harness:
    """The harness in the checkpoint's export. There is none if its tokens ran out before the search began."""
    if not (folder := _folder(bench, share) / "export").exists():
        return Harness()
    return read_export(folder).routed(bench.task.name)[0].harness


async def _train(bench: Bench, share: float) -> None:
    """Go on with the one run up to this share of the budget, and export a finished copy of it."""
    run, checkpoint = bench.folder / "trinity" / "run", _folder(bench, share)
    if checkpoint.exists():
        return
    with contextlib.suppress(LimitReached):
        await _run(bench, run, share, share * bench.settings.actor_tokens - _spent(run)["actor_tokens"])
    shutil.rmtree(draft := checkpoint.with_suffix(".partial"), ignore_errors=True)
    shutil.copytree(run, copy := draft / "run")
    if train := verified(copy).get("train"):
        if not train.sealed:
            await _run(bench, copy, share, 0, finish=True)
        export, name = export_of(copy), bench.task.name
        # The run has no sealed test of its own, which is where a task's harness is otherwise noted.
        task = export.tasks[name].model_copy(update={"harness": export.routing.settled[name]})
        write_export(export.model_copy(update={"tasks": {name: task}}), draft / "export")
    draft.rename(checkpoint)


async def _run(bench: Bench, run: Path, share: float, tokens: float, *, finish: bool = False) -> None:
    async with open_host(_project(bench, share), bench.folder, Printed(f"{bench.task.name}, {TRINITY}")) as host:
        host.environments.adopt(host.project.tasks[0], PublicDriver(bench.task))
        host.sandbox = bench.sandbox
        host.providers.opened |= {"actor": _Rationed(bench, host, tokens), "author": bench.mailbox(TRINITY)}
        async with open_run(host, _STAGES, run, finish=finish) as pending:
            await run_pending(host, pending)


def _project(bench: Bench, share: float):
    tables = {
        "seed": bench.plan.seed,
        "models": {
            "actor": {"provider": "local", "model": bench.plan.actor.model},
            "author": {"provider": "mailbox", "model": "strong author", "folder": "mailbox"},
        },
        "roles": {"actor": "actor", "author": "author"},
        "agent": bench.agent.model_dump(exclude_none=True),
        "limits": {"module_seconds": SANDBOX_SECONDS},
        "training": {"max_episodes": int(share * bench.most_episodes)},
        "evaluation": {"instances": bench.settings.sealed_cases},
        "tasks": [task_table(bench)],
    }
    return project_from(tables, "the plan")


def _folder(bench: Bench, share: float) -> Path:
    return bench.folder / "trinity" / _FOLDERS[share]


def _spent(run: Path) -> dict[str, int]:
    counts = (0, 0, 0, 0)
    if run.exists() and (stages := stages_in(run)):
        with query.over(run / stage for stage in stages) as connection:
            counts = connection.execute(_SPENT).fetchone()
    return dict(zip(("actor_tokens", "episodes", "author_tokens", "author_requests"), counts, strict=True))


class _Rationed:
    """The actor, which stops the run before the first call that could overspend."""

    def __init__(self, bench: Bench, host, tokens: float):
        self._bench, self._host, self._left, self._held = bench, host, tokens, 0
        self._settled = asyncio.Event()

    async def complete(self, request):
        most = sum(self._bench.count(text) + _FRAME_TOKENS for text in texts_of(request)) + request.max_tokens
        while self._held + most > self._left:
            if not self._held:
                raise self._host.budget.stop(LimitReached("The arm's tokens are spent."))
            self._settled.clear()
            await self._settled.wait()
        self._held += most
        try:
            reply = await self._bench.actor.complete(request)
            self._left -= tokens_of(reply)
            return reply
        finally:
            self._held -= most
            self._settled.set()

    async def close(self):
        pass
