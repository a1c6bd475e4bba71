"""Running a task's arms side by side, and the transfer of Trinity's export to a strong actor."""

from functools import partial
from pathlib import Path

from pydantic import TypeAdapter

from benchmarks.public import controls, gepa_arms
from benchmarks.public.bench import Bench, Point, side_by_side
from benchmarks.public.one_shot import one_shot_points
from benchmarks.public.plan import AGAIN, BARE, EQUAL_TOKENS, GEPA_CODE, GEPA_PROMPT, MODULES_ONLY, ONE_SHOT, TRINITY
from benchmarks.public.store import read_points
from benchmarks.public.trinity_arm import exported, trinity_points
from trinity.core.concurrency import together
from trinity.core.errors import BadInput
from trinity.core.files import write_atomically
from trinity.harness.module import Harness

STRONG_BARE, STRONG_TRINITY = "transfer-bare", "transfer-trinity"
_POINTS = TypeAdapter(list[Point])


def points_of(folder: Path, arm: str) -> list[Point]:
    """An arm's points on the task in `folder`, with the final one last. There are none until it has finished."""
    return read_points(folder / "points" / f"{arm}.json", _POINTS)


async def run_arms(bench: Bench, arms) -> None:
    """A control needs Trinity's result, so naming one runs Trinity too."""

    async def bare():
        return [await bench.test(BARE, bench.harnessed(Harness()))]

    async def trinity_and_controls():
        *_, final = await _once(bench, TRINITY, partial(trinity_points, bench))
        after = {
            EQUAL_TOKENS: partial(controls.equal_token_points, bench, final),
            MODULES_ONLY: partial(controls.modules_only_points, bench),
        }
        await together(_once(bench, arm, work) for arm, work in after.items() if arm in arms)

    alone = {
        BARE: bare,
        ONE_SHOT: partial(one_shot_points, bench),
        GEPA_PROMPT: partial(gepa_arms.prompt_points, bench),
        GEPA_CODE: partial(gepa_arms.code_points, bench),
    }
    lines = [_once(bench, arm, work) for arm, work in alone.items() if arm in arms]
    await side_by_side(lines + ([trinity_and_controls()] if {*arms} - alone.keys() else []))


async def run_again(bench: Bench) -> None:
    """Run only Trinity's arm once more, beside the points that are stored."""
    if not (bare := points_of(bench.folder, BARE)):
        raise BadInput(f"{bench.folder} holds no results to look at again. Begin with a copy of the stored ones.")
    await _once(bench, AGAIN, partial(trinity_points, bench, AGAIN, *bare))


async def run_transfer(bench: Bench) -> None:
    """Play the first sealed cases with a strong actor, bare and under the export, each through its own mailbox."""
    if not points_of(bench.folder, TRINITY):
        raise BadInput(f"There is no export to transfer yet. Run the arm {TRINITY} on {bench.task.name} first.")

    async def play(arm, harness):
        cases = bench.plan.transfer_cases
        return [await bench.test(arm, bench.harnessed(harness), bench.mailbox(arm), cases, learnt=harness.label)]

    harnesses = {STRONG_BARE: Harness(), STRONG_TRINITY: exported(bench)}
    await side_by_side(_once(bench, arm, partial(play, arm, harness)) for arm, harness in harnesses.items())


async def _once(bench: Bench, arm: str, work) -> list[Point]:
    if not points_of(bench.folder, arm):
        write_atomically(bench.folder / "points" / f"{arm}.json", _POINTS.dump_json(await work(), indent=1))
        print(f"{bench.task.name}, {arm}: done", flush=True)
    bench.close_mailbox(arm)
    return points_of(bench.folder, arm)
