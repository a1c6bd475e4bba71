"""Two measurements of discovery.

    python -m benchmarks.discover runs/found --benchmarks FOLDER --mailbox MAILBOX

FOLDER holds a folder for each benchmark, as it was published. Whoever answers MAILBOX is the author and the reviewer.
The same command resumes. It prints how many tasks became runnable, the requests that this took, and how an
always-right and an always-wrong actor score on each task's test cases. A task's data counts as present if its
benchmark's folder holds a data file of over 10 kB, whether or not that file is the task's or has answers.

    python -m benchmarks.discover runs/discover folder searxng anthropic

This goes from a topic to metrics with the embedded model, on the installed packages' documents, by each back end.
For the last two, the documents are served as HTML on loopback. The search services are the tests' scripted servers,
which rank the same documents; the one for Anthropic's tool fails once and pauses every turn. Those two runs train
nothing, and take a very small test.
"""

import argparse
import asyncio
import json
import random
import subprocess
import sys
import time
import tomllib
from collections import Counter
from pathlib import Path

import tomli_w
from markdown_it import MarkdownIt

from tests.support.commands import real_command
from tests.support.server import ModelServer
from tests.support.site import Site
from tests.support.web_search import query_of, result, turn, use
from trinity.adapters.playable import example_of
from trinity.config.loading import load_project
from trinity.config.variables import DEFAULT_MODELS
from trinity.core.driver import FREE_TEXT
from trinity.core.model import Reply
from trinity.harness.agent import ActorTraits
from trinity.harness.module import Harness
from trinity.ledger import query
from trinity.ledger.records.discovery import Handoff
from trinity.runtime.host import open_host
from trinity.runtime.setup import EpisodeSetup, HostLink
from trinity.stages.discover.documents.passages import PassageIndex, passages_of


def publish(site, documents):
    """Gives a function from a query to URLs."""
    texts = {}
    for file in sorted(documents.rglob("*.md")):
        page = MarkdownIt().enable("table").render(text := file.read_text())
        path = f"/{file.relative_to(documents).with_suffix('.html')}"
        texts[site.serve(path, f"<!doctype html><html><body><main>{page}</main></body></html>", "text/html")] = text

    def find(query):
        index = PassageIndex()  # For each query, since it belongs to one thread.
        for url, text in texts.items():
            index.add(passages_of(url, url, text, 1000))
        return index.sources(query, 5)

    return find


def web_search(find):
    errors = ["unavailable"]

    def answer(body):
        if errors:
            raise turn(use(query_of(body)), result(errors.pop()))
        if len(body["messages"]) == 1:
            raise turn(use(query_of(body)), stop="pause_turn")
        raise turn(result(find(query_of(body))), searches=1)

    return answer


def measure(folder, backend):
    subprocess.check_output(real_command("init", folder, "--template", "discover"))
    table = tomllib.loads((file := folder / "trinity.toml").read_text())
    with Site() as site, ModelServer() as searcher:
        site.search_with(find := publish(site, folder / "documents"))
        searcher.policy = web_search(find)
        if backend != "folder":
            table["discover"] |= {"search": backend, "allow_private": [site.host], "fetch_delay": 0}
            table |= {"training": {"iterations": 0}, "exploration": {"episodes": 1}, "evaluation": {"instances": 2}}
        if backend == "searxng":
            table["discover"]["url"] = site.url
        if backend == "anthropic":
            web = {"provider": "anthropic", "model": "scripted", "base_url": searcher.url}
            table["models"] = {"small": {"provider": "local", "model": DEFAULT_MODELS["local"]}, "web": web}
            table["roles"] = {"actor": "small", "searcher": "web"}
        file.write_text(tomli_w.dumps(table))
        began = time.monotonic()
        subprocess.run(real_command("run", folder, "--out", folder / "run"), check=True, stdout=sys.stderr)
    metrics = json.loads(subprocess.check_output(real_command("metrics", folder / "run", "--json")))
    minutes = round((time.monotonic() - began) / 60, 1)
    return metrics["runs"][0]["discovery"] | {"overall": metrics["overall"], "minutes": minutes}


DATA_SUFFIXES = {".json", ".jsonl", ".csv", ".tsv", ".parquet", ".xlsx", ".xml", ".txt", ".gz", ".zip"}


def discover_in(out, benchmarks, model, topic):
    """Run the discover stage with default settings, but for gaps in the split, which do not matter here."""
    table = {
        "models": {"author": model},
        "discover": {"topic": topic, "folder": str(benchmarks.resolve()), "accept_gaps": True},
    }
    (project := out / "project").mkdir(parents=True, exist_ok=True)
    (project / "trinity.toml").write_text(tomli_w.dumps(table))
    subprocess.run(real_command("discover", project, "--out", out / "run"), check=True, stdout=sys.stderr)
    return project, out / "run"


async def plans_of(environment, folder, instance, others):
    """Return the actions that should win a case, and those that should lose it. None stands for a random action."""
    task = environment.task
    if task.driver != "dataset":
        routes = {route.kind: [*route.actions] for route in await environment.routes(task.options, instance)}
        return routes.get("solution"), routes.get("wrong", [])
    rows = (folder / task.options["path"]).read_text().splitlines()

    async def reply_to(each):
        reference = await environment.reference_answer(each)
        solution = json.loads(rows[each["row"] - 1]).get("solution")
        return solution if reference is None else reference

    row, right = json.loads(rows[instance["row"] - 1]), await reply_to(instance)
    if choices := row.get("choices"):
        wrong = next(each for each in choices if each not in row["answer"])
        return [right], [f"Answer: {wrong}" if task.options["reply"] == "free" else wrong]
    for other in others:
        mine, theirs = row["answer"], json.loads(rows[other["row"] - 1])["answer"]
        is_shared = (
            isinstance(mine, list) and "scorer" in task.options and {*map(str.lower, mine)} & {*map(str.lower, theirs)}
        )
        if mine != theirs and not is_shared:
            return [right], [await reply_to(other)]
    return [right], []


async def wins(host, task, case, actions):
    """Play one episode in the real loop, with a model that answers with `actions` and then at random."""
    waiting, chance = [*actions], random.Random(0)

    async def complete(request):
        schema = request.turn.action_schema
        action = waiting.pop(0) if waiting else example_of(schema, chance)
        return Reply(text=str(action) if schema == FREE_TEXT else json.dumps({"answer": action}))

    setup = EpisodeSetup(
        scope="benchmark",
        world=task.options,
        case=case,
        harness=Harness(),
        agent=host.project.agent_for(task),
        traits=ActorTraits(),
        action_budget=task.action_budget,
        score_range=None,
    )
    episode = await host.play_here(setup, host.environments.of(task), HostLink(complete, lambda image: ""))
    return episode["outcome"] == "won"


async def actors_scores(project, handoff):
    """Return, by task, the cases that each actor played and won. A case with no known solution is not played right."""
    scores = {}
    async with open_host(*load_project(project)) as host:
        for task in handoff.tasks:
            cases, right, wrong = handoff.pools[task.id].test, [], []
            for case in cases:
                others = [each.instance for each in cases]
                winning, losing = await plans_of(host.environments.of(task), project, case.instance, others)
                right += [await wins(host, task, case, winning)] if winning and winning != [None] else []
                wrong += [await wins(host, task, case, losing)]
            scores[task.id] = right, wrong
    return scores


def report(project, run, benchmarks):
    def has_data(place):
        files = (benchmarks / Path(place).parts[0] if "/" in place else benchmarks).rglob("*")
        return any(file.suffix in DATA_SUFFIXES and file.stat().st_size > 10_000 for file in files)

    handoff = Handoff.model_validate_json((run / "discover/handoff.json").read_bytes())
    library, scores = handoff.library, asyncio.run(actors_scores(project, handoff))
    for task in library.tasks:
        if task.id in scores:
            right, wrong = (f"{sum(each)}/{len(each)}" for each in scores[task.id])
            how = f"{task.written.label}; {task.written.left_out} left out" if task.written else task.offer.key
            print(f"{task.id}: {task.cohort}, always right {right}, always wrong {wrong} ({how})")
        else:
            print(f"{task.id}: {task.status}. {task.problem or ''}")
    for each in library.rejected:
        print(f"{each.name}: rejected, since {each.reason}")
    present = {task.id for task in library.tasks if has_data(task.claims["inputs"].quote.place)}
    with_data = len(present) + sum(has_data(each.place) for each in library.rejected)
    with query.over([run / "discover"]) as connection:
        roles = Counter(role for (role,) in connection.execute("SELECT role FROM calls").fetchall())
    found = len(library.tasks) + len(library.rejected)
    sound = [task for task, (right, wrong) in scores.items() if right and all(right) and not any(wrong)]
    print(f"\nTasks found: {found}, of which {len(library.tasks)} accepted; {library.waiting} more wait for a round")
    print(f"Data present: {with_data}, of which {len(present & {*scores})} runnable")
    print(f"Runnable: {len(scores)}, of which {len(sound)} score the actors at 100% and 0%")
    print(f"Requests: {dict(roles)}. A task: {roles['author'] / found:.2f} author, {roles.total() / found:.2f} in all")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("backends", nargs="*")
    parser.add_argument("--benchmarks", type=Path)
    parser.add_argument("--mailbox", type=Path)
    parser.add_argument("--topic", default="benchmarks for language and vision models, of any kind")
    given = parser.parse_args()
    if bool(given.benchmarks) != bool(given.mailbox):
        parser.error("--benchmarks and --mailbox go together")
    if given.benchmarks:
        mailbox = {"provider": "mailbox", "folder": str(given.mailbox.resolve())}
        report(*discover_in(given.out, given.benchmarks, mailbox, given.topic), given.benchmarks)
    for name in given.backends:
        print(name, json.dumps(measure(given.out / name, name)), flush=True)
