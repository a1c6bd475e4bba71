"""Worlds against no worlds, on pictures whose test is drawn in another style, with a strong author.

    python -m benchmarks.worlds OUT circles bars --seeds 0 1 2

Each run's author answers in OUT/FAMILY-SEED/author, and each family's reviewer in OUT/reviewer-FAMILY. Both arms of a
run have one author's mailbox, so they share their drafts and differ from the first world on. The same command resumes.
"""

import argparse
import asyncio
import json
from pathlib import Path
from statistics import fmean, stdev

from scipy.stats import t
from transformers import AutoTokenizer

from benchmarks.printed import Printed
from benchmarks.worlds.families import ACTOR, FAMILIES, write_project
from trinity.config.loading import load_project
from trinity.core.data import digest
from trinity.core.model import Usage
from trinity.ledger import query
from trinity.ledger.run import WHOLE_RUN
from trinity.models.command import as_text
from trinity.models.mailbox import MailboxModel
from trinity.models.providers import open_model
from trinity.runtime.host import open_host
from trinity.stages.pipeline.run import open_run, run_pending

TRAINING, ARMS = WHOLE_RUN[:4], ("worlds", "none")
#: What an image is taken to cost an author.
IMAGE_TOKENS = 100


class SharedActor:
    """One loaded model for all runs. It decodes greedily, so a repeated request is computed once, but billed."""

    def __init__(self, config):
        self.model, self._replies = open_model(config, Path(), print, None), {}

    async def complete(self, request):
        key = digest(request.model_copy(update={"address": "", "turn": None}).as_json())
        if key not in self._replies:
            self._replies[key] = await self.model.complete(request)
        return self._replies[key]

    async def close(self):
        pass


class CountedMailbox(MailboxModel):
    """A mailbox gives no token counts, so they are made with the actor's tokenizer."""

    tokenizer = None

    async def complete(self, request):
        reply = await super().complete(request)
        images = sum(len(message.images) for message in request.messages)
        read, written = (len(self.tokenizer.encode(each)) for each in (as_text(request, lambda _: ""), reply.text))
        return reply.model_copy(
            update={"usage": Usage(input_tokens=read + IMAGE_TOKENS * images, output_tokens=written)}
        )


async def run(folder, actors):
    project, _ = load_project(folder)
    async with open_host(project, folder, progress := Printed(f"{folder.parent.name}/{folder.name}")) as host:
        config = project.models["actor"]
        host.providers.opened["actor"] = actors[config.model] = actors.get(config.model) or SharedActor(config)
        for role in ("author", "reviewer"):
            host.providers.opened[role] = CountedMailbox(folder / project.models[role].folder, progress.say)
        async with open_run(host, WHOLE_RUN, folder / "run") as pending:
            await run_pending(host, pending)


def tokens(folder, where="true"):
    """The tokens of exploration, analysis and training."""
    with query.over(folder / "run" / stage for stage in TRAINING) as ledgers:
        return ledgers.execute(f"SELECT sum(input_tokens + output_tokens) FROM calls WHERE {where}").fetchone()[0] or 0


def search_of(folder):
    return json.loads((folder / "run/train/training-complete.json").read_bytes())["search"]


async def pair(home, family, seed, actors):
    # The arm without worlds ends first, so that its author has seen no world.
    for arm in reversed(ARMS):
        write_project(home / arm, family, seed, worlds=arm == "worlds")
        await run(home / arm, actors)


def outcomes(folder, arm="trained"):
    [result] = json.loads((folder / "run/route/test-results.json").read_bytes())["tasks"]
    return {each["case"]: each[arm] for each in result["pairs"]}


def report(homes):
    print("| run | bare | no worlds | worlds | tokens, no worlds | tokens, worlds | of those, on worlds | cases kept |")
    leads = []
    for home in homes:
        worlds, none = (home / arm for arm in ARMS)
        won, without = outcomes(worlds), outcomes(none)
        leads.append([won[case] - without[case] for case in won])
        shares = (f"{fmean(each.values()):.1%}" for each in (outcomes(none, "base"), without, won))
        own = tokens(worlds, "address LIKE '%/built=%'")
        kept = sum(each["cases"] for each in search_of(worlds).get("worlds", ()))
        print(f"| {home.name} | {' | '.join(shares)} | {tokens(none):,} | {tokens(worlds):,} | {own:,} | {kept} |")
    print(f"\nWorlds add {100 * fmean(map(fmean, leads)):+.1f} points.")
    if len(means := [100 * fmean(each) for each in leads]) > 1:
        half = t.ppf(0.975, len(means) - 1) * stdev(means) / len(means) ** 0.5
        print(f"Its 95% interval, over the runs: {fmean(means) - half:+.1f} to {fmean(means) + half:+.1f}.")


async def main(given):
    CountedMailbox.tokenizer, actors = AutoTokenizer.from_pretrained(ACTOR), {}
    homes = {
        given.out.resolve() / f"{family}-{seed}": (family, seed) for family in given.families for seed in given.seeds
    }
    try:
        await asyncio.gather(*(pair(home, *homes[home], actors) for home in homes))
    finally:
        for actor in actors.values():
            await actor.model.close()
    report(homes)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("families", nargs="+", choices=FAMILIES)
    parser.add_argument("--seeds", nargs="+", type=int, required=True)
    asyncio.run(main(parser.parse_args()))
