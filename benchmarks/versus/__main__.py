"""Trinity against GEPA, with the same actor, author, instances and budget of actor calls.

    python -m benchmarks.versus OUT [--strong] [--seeds N ...] [--arms NAME ...] [--practice]

The same command goes on after a stop. With --strong, the author answers through the mailboxes in OUT.
"""

import argparse
import asyncio
import shutil
from functools import partial
from pathlib import Path

from benchmarks.versus.bench import Bench, Point, run_stages
from benchmarks.versus.gepa_arm import gepa_points
from benchmarks.versus.replies import Remembering
from benchmarks.versus.trinity_arms import TRAINING, trinity_points
from trinity.config.loading import load_project
from trinity.config.model import ModelConfig
from trinity.config.tables import Authoring, RolesConfig
from trinity.core.model import Usage
from trinity.harness.catalogue import starters
from trinity.harness.module import Harness
from trinity.models.mailbox import MailboxModel
from trinity.runtime.host import open_host
from trinity.stages.discover.stage import Handoff

BUDGET, STRONG_BUDGET = 600, 400
STRONG_TASKS = ("arithmetic", "equations", "factors", "backward", "decimals", "reversal")
STRONG_ARMS = ("bare", "all starters", "GEPA", "Trinity", "Trinity without worlds")
_CHARS_PER_TOKEN = 3.5


class Estimating(MailboxModel):
    """A mailbox counts no tokens, so both methods' are estimated from their characters."""

    async def complete(self, request):
        reply = await super().complete(request)
        read = len(request.system) + sum(len(message.text) for message in request.messages)
        tokens = [round(chars / _CHARS_PER_TOKEN) for chars in (read, len(reply.text))]
        return reply.model_copy(update={"usage": Usage(input_tokens=tokens[0], output_tokens=tokens[1])})


def with_strong_author(project):
    tables = {
        "models": project.models | {"strong": ModelConfig(provider="mailbox", model="strong", folder="mailbox")},
        "roles": RolesConfig(actor="small", author="strong"),
        "authoring": Authoring(behaviours=1, proposers=1, review_rounds=0),
        "training": project.training.model_copy(update={"iterations": 4}),
        "evaluation": project.evaluation.model_copy(update={"instances": 16, "skills": False}),
        "tasks": tuple(map(project.task, STRONG_TASKS)),
    }
    return project.model_copy(update=tables)


async def untrained(bench, arm, harness):
    return [Point(arm, 0, won=await bench.test(harness=harness))]


def arms_of(bench, budget, *, sealed):
    curve, everything = [budget // 4, budget // 2, budget], Harness(modules=tuple(each.module for each in starters()))
    arms = {
        "bare": partial(untrained, bench, "bare", Harness()),
        "all starters": partial(untrained, bench, "all starters, untrained", everything),
    }
    arms = (arms if sealed else {}) | {"GEPA": partial(gepa_points, bench, curve, sealed=sealed)}
    for arm in TRAINING:
        arms[arm] = partial(trinity_points, bench, arm, curve if arm == "Trinity" else [budget], sealed=sealed)
    return arms


async def run_seed(project, actor, options):
    (folder := options.out / f"seed-{project.seed}").mkdir(exist_ok=True)

    def author_of(arm):
        """Each arm has a mailbox of its own, so that no author carries what it learns to another."""
        return Estimating(options.out / "mailbox" / arm.replace(" ", "-"), print) if options.strong else actor

    async with open_host(project, folder) as host:
        await run_stages(host, ["discover"], folder / "pools")
        handoff = Handoff.model_validate_json((folder / "pools/discover/handoff.json").read_text())
        bench = Bench(host, folder, handoff, actor, author_of)
        arms = arms_of(bench, STRONG_BUDGET if options.strong else BUDGET, sealed=not options.practice)
        wanted = [name for name in arms if name in (options.arms or (STRONG_ARMS if options.strong else arms))]

        async def in_turn(names):
            for name in names:
                await bench.once(name, arms[name])

        # GEPA mostly waits for one long reply, and with a strong author every arm does.
        lines = [[name] for name in wanted] if options.strong else [["GEPA"], [name for name in arms if name != "GEPA"]]
        await asyncio.gather(*(in_turn([name for name in line if name in wanted]) for line in lines))


async def main(options):
    options.out.mkdir(parents=True, exist_ok=True)
    project, _ = load_project(shutil.copy(Path(__file__).with_name("trinity.toml"), options.out / "trinity.toml"))
    actor = Remembering(project.models["small"].model, options.out / "replies.jsonl")
    project = with_strong_author(project) if options.strong else project
    seeds = options.seeds or ([4] if options.strong else [4, 5, 6])
    await asyncio.gather(*(run_seed(project.model_copy(update={"seed": seed}), actor, options) for seed in seeds))
    await actor.close()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("--strong", action="store_true", help="the smaller set, with a strong author")
    parser.add_argument("--seeds", type=int, nargs="+")
    parser.add_argument("--arms", nargs="+")
    parser.add_argument("--practice", action="store_true", help="train, and play no sealed case")
    asyncio.run(main(parser.parse_args()))
