"""Trinity's arms. A point is a run that was stopped at its budget, and then ended with `--finish`."""

import contextlib
import dataclasses
import shutil

from benchmarks.versus.bench import Point, run_stages
from trinity.core.errors import LimitReached
from trinity.ledger import query
from trinity.ledger.run import stages_in
from trinity.reports.sources import opened
from trinity.stages.train.search.paper import Aborted

#: By arm, how its [training] table differs. The published protocol keeps its published numbers.
TRAINING = {
    "Trinity": {},
    "Trinity without worlds": {"world_attempts": 0},
    "Trinity, paper protocol": {"protocol": "paper", "iterations": 4, "world_attempts": 5},
}
EQUAL_TOKENS = "bare at equal tokens"
_SPENT = """
SELECT count(*) FILTER (role = 'actor' AND stage <> 'route'),
    coalesce(sum(input_tokens + output_tokens) FILTER (role <> 'actor'), 0)
FROM calls
"""


class Rationed:
    """Stops the run at its last actor call. Calls that are in flight finish, and are counted."""

    def __init__(self, model, host, left):
        self._model, self._host, self._left = model, host, left

    async def complete(self, request):
        self._left -= "/role=actor/" in request.address
        if self._left <= 0:
            self._host.budget.stop(LimitReached("The arm's budget is spent."))
        return await self._model.complete(request)


def _spent(run):
    with query.over(run / stage for stage in stages_in(run)) as connection:
        return connection.execute(_SPENT).fetchone()


def _host(bench, arm, arms=(), left=float("inf")):
    project = bench.host.project
    tables = {
        "training": project.training.model_copy(update=TRAINING[arm]),
        "evaluation": project.evaluation.model_copy(update={"arms": arms}),
    }
    host = dataclasses.replace(bench.host, project=project.model_copy(update=tables))
    host.models = {"small": Rationed(bench.actor, host, left), "strong": bench.author_of(arm)}
    return host


async def trinity_points(bench, arm, budgets, *, sealed):
    run, points = bench.folder / arm / "training", []
    if not run.exists():
        shutil.copytree(bench.folder / "pools", run)
    for budget in budgets:
        if not (ended := run.with_name(str(budget))).exists():
            with contextlib.suppress(LimitReached, Aborted):
                host = _host(bench, arm, left=budget - _spent(run)[0])
                await run_stages(host, ["explore", "analyse", "train"], run)
            shutil.copytree(run, ended)
        points += await _ended(bench, arm, budget, ended, sealed=sealed, last=budget == budgets[-1])
    return points


async def _ended(bench, arm, budget, run, *, sealed, last):
    if "train" not in stages_in(run):
        return [Point(arm, budget, *_spent(run), await bench.test() if sealed else None, "nothing yet")]
    host = _host(bench, arm, ("equal-tokens",) * (last and arm == "Trinity"))
    await run_stages(host, ["train", "route"] if sealed else ["train"], run, finish=True)
    with opened([run]) as [source]:
        tasks, changes = source.results.tasks, source.training.changes
    won = {task.task: {pair.case: pair.trained for pair in task.pairs} for task in tasks} or None
    kept = ", ".join(dict.fromkeys(change.module for change in changes if change.kept)) or "nothing"
    equal = {task.task: each.won for task in tasks for each in task.arms if each.name == EQUAL_TOKENS}
    return [Point(arm, budget, *_spent(run), won, kept), *[Point(EQUAL_TOKENS, 0, won=equal)] * bool(equal)]
