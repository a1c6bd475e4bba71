"""A coordinator over bare models, on all the tasks at once. Its ablation has one turn, so it can only route."""

from collections.abc import Iterator
from pathlib import Path
from statistics import fmean

from pydantic import TypeAdapter

from benchmarks.coordinator_baselines import with_baselines
from benchmarks.printed import Printed
from benchmarks.public.bench import Bench
from benchmarks.public.driver import PublicDriver, task_table
from benchmarks.public.models import Memo
from benchmarks.public.store import read_points
from trinity.config.loading import project_from
from trinity.core.data import Record
from trinity.core.files import write_atomically
from trinity.ledger.records.results import TeamOutcome
from trinity.runtime.host import open_host
from trinity.stages.pipeline.run import open_run, run_pending

ROUTER, WHOLE = "routing only", "all three parts"
_STAGES = ("discover", "profile", "coordinator")


class TeamPoint(Record):
    """A member or a leader on the sealed cases, which are in the same order for all."""

    name: str
    #: Which training it is from. None for a member.
    training: str | None
    won: dict[str, list[bool]]
    #: Means for one episode.
    usd: float
    asides: float


class _Tested(Record, extra="ignore"):
    members: dict[str, list[TeamOutcome]]
    leaders: dict[str, list[TeamOutcome]]


_POINTS = TypeAdapter(list[TeamPoint])


def team_points(out: Path) -> list[TeamPoint]:
    return read_points(out / "team/points.json", _POINTS)


async def run_team(benches: list[Bench], models: dict, out: Path) -> None:
    """`models` has each member but the plan's actor, whose replies the other arms share."""
    plan, points = benches[0].plan, {(each.name, each.training): each for each in team_points(out)}
    members = {name: Memo(model, out / f"team/replies-{name}.jsonl") for name, model in models.items()}
    members |= {name: _SharedActor(benches) for name in plan.team.members.keys() - members.keys()}
    for training, turns in {ROUTER: 1, WHOLE: plan.team.turns}.items():
        if ("coordinator", training) in points:
            continue
        run = out / f"team/turns-{turns}"
        async with open_host(_project(benches, turns), out, Printed(f"team, {training}")) as host:
            for task, bench in zip(host.project.tasks, benches, strict=True):
                host.environments.adopt(task, PublicDriver(bench.task))
            host.providers.opened |= members
            with with_baselines():
                async with open_run(host, _STAGES, run) as pending:
                    await run_pending(host, pending)
        tested = _Tested.model_validate_json((run / "coordinator/test-results.json").read_bytes())
        points |= {(each.name, each.training): each for each in _points(tested, training)}
        write_atomically(out / "team/points.json", _POINTS.dump_json([*points.values()]))


def _points(tested: _Tested, training: str) -> Iterator[TeamPoint]:
    for name, outcomes in (tested.members | tested.leaders).items():
        won = {}
        for each in outcomes:
            won.setdefault(each.task, []).append(each.won)
        yield TeamPoint(
            name=name,
            training=training if name.startswith("coordinator") else None,
            won=won,
            usd=fmean(each.usd for each in outcomes),
            asides=fmean(sum(part != "worker" for _, part in each.turns) for each in outcomes),
        )


def _project(benches: list[Bench], turns: int):
    plan = benches[0].plan
    models = {
        name: {"provider": "local", "model": each.model, "usd_per_mtok": {"input": each.price, "output": each.price}}
        for name, each in plan.team.members.items()
    }
    tables = {
        "seed": plan.seed,
        "models": models,
        "limits": {"max_calls": 100_000},
        "team": plan.team.settings,
        "coordinator": plan.team.coordinator | {"turns": turns},
        "evaluation": {"instances": plan.team.sealed_cases},
        "tasks": [task_table(bench) | {"agent": bench.agent.model_dump(exclude_none=True)} for bench in benches],
    }
    return project_from(tables, "the plan")


class _SharedActor:
    """The plan's actor, through the memo of the task whose prompt a request has."""

    def __init__(self, benches: list[Bench]):
        self._benches = benches

    async def complete(self, request):
        [bench] = [each for each in self._benches if each.agent.system_prompt in request.system]
        return await bench.actor.complete(request)

    async def close(self):
        pass
