"""benchmarks/public on a small made-up Banking77, with a scripted actor and scripted answers in every mailbox."""

import asyncio
import contextlib
import json
import random
import re
from types import SimpleNamespace

import pytest

from benchmarks.public.__main__ import main, parse, play
from benchmarks.public.arms import points_of
from benchmarks.public.bench import Point
from benchmarks.public.plan import ARMS, PLAN, Plan
from benchmarks.public.report import report, targets
from benchmarks.public.store import Store
from benchmarks.public.tasks import load_task
from trinity.adapters.playable import example_of
from trinity.core.errors import BadInput
from trinity.core.model import Reply, Usage

INTENTS = ("card", "cash", "loan", "rate")
#: The actor's tokens pay for one whole batch of a race.
SIZES = {"training_rows": 24, "validation_cases": 4, "sealed_cases": 8, "actor_tokens": 2000, "max_tokens": 8}
CODE = """```python
def solve(text, schema, llm, similar, rows):
    assert text not in [row["text"] for row in rows + similar(text)]
    return llm(similar(text)[0]["answer"] + "!", schema=schema)
```"""
MOVE = {"action": "submit", "summary": "Show examples.", "base": "0", "system_prompt": ""}
MOVE |= {name: [] for name in ("looks", "prompt_edits", "tool_descriptions", "modules", "remove")}
MOVE["starters"] = [{"id": "similar_examples", "parameters": ""}]


def count(text):
    return len(text.split())


class Actor:
    """It copies the last example or order that it is shown, and else says the first intent."""

    def __init__(self):
        self.asked = []

    async def complete(self, request):
        self.asked.append(text := " ".join([request.system, *(message.text for message in request.messages)]))
        shown = ["".join(groups) for groups in re.findall(r'-> "(\w+)"|(\w+)!', text)]
        usage = Usage(input_tokens=count(text), output_tokens=2)
        return Reply.of(json.dumps({"answer": ["card", *shown][-1]})).model_copy(update={"usage": usage})

    async def close(self):
        pass


def written(arm, request):
    fields, text = (request["schema"] or {}).get("properties", {}), request["messages"][-1]["text"]
    if "answer" in fields:
        return json.dumps({"answer": re.search(r"about my (\w+)", text)[1]})
    if arm.startswith("trinity"):
        move = MOVE | {"action": "stop"} if "Show examples." in text else MOVE
        return json.dumps(move if "action" in fields else example_of(request["schema"], random.Random(0)))
    if arm == "one-shot" and len(request["messages"]) == 1:
        return "```\ndef solve(:\n```"
    return "```\nAlways say cash!\n```" if arm == "gepa-prompt" else CODE


async def answering(out, work, most=None):
    """Answer every mailbox until the work ends, or kill it after `most` answers."""
    running, answered = asyncio.ensure_future(work), 0
    while not running.done():
        for file in out.glob("mailbox/*/*/*.request.json"):
            if not (reply := file.with_name(file.name.replace("request.json", "reply.txt"))).exists():
                reply.write_text(written(file.parent.name, json.loads(file.read_text())))
                answered += 1
        if most and answered >= most:
            running.cancel()
        await asyncio.sleep(0.02)
    with contextlib.suppress(asyncio.CancelledError):
        await running


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """One whole run and its transfer, which was killed once on the way."""
    data, plan, actor = tmp_path_factory.mktemp("public"), Plan.read(PLAN), Actor()
    (data / "banking77").mkdir()
    for name in ("train", "test"):
        rows = [
            f"Ticket {name} {n} is about my {intent},{intent}"
            for n, intent in enumerate(INTENTS * 8, 32 * (name == "test"))
        ]
        (data / "banking77" / f"{name}.csv").write_text("\n".join(["text,category", *rows]))
    task = plan.tasks["banking77"].model_copy(update=SIZES)
    search = plan.search.model_copy(update={"most_proposals": 2})
    plan, out = plan.model_copy(update={"tasks": {"banking77": task}, "search": search}), data / "out"

    def step(name, plan=plan, most=None):
        asyncio.run(answering(out, play(parse([name, str(out), "--data", str(data)]), plan, actor, count), most))

    step("warm")
    warmed = len(actor.asked)
    step("run", most=5)
    assert not all(points_of(out / "banking77", arm) for arm in ARMS)
    step("run")
    step("transfer")
    points = {arm: points_of(out / "banking77", arm) for arm in ARMS}
    return SimpleNamespace(plan=plan, data=data, out=out, actor=actor, step=step, points=points, warmed=warmed)


def test_every_arm_is_scored_on_the_same_sealed_cases_which_no_author_reads(run):
    sealed = load_task("banking77", run.plan, run.data).sealed
    assert {(*each.won,) for points in run.points.values() for each in points} == {(*(row.id for row in sealed),)}
    final = {arm: sum(points[-1].won.values()) for arm, points in run.points.items()}
    assert final["bare"] == final["bare-equal-tokens"] == sum(row.truth == "card" for row in sealed)
    assert [final[arm] for arm in ("one-shot", "gepa-code", "trinity", "modules-only")] == [8] * 4
    read = [file.read_text() for file in run.out.glob("mailbox/*/*/*.md") if "transfer" not in file.parent.name]
    assert any("Ticket train" in text for text in read) and not any("Ticket test" in text for text in read)


def test_no_request_is_paid_twice_and_yet_each_arm_is_charged(run):
    assert len(run.actor.asked) == len({*run.actor.asked})
    # Both modes of GEPA begin with the bare agent's requests, on the same validation cases.
    bare = 4 * min(run.points["bare"][0].sealed_tokens.values())
    assert all(run.points[arm][0].actor_tokens >= bare for arm in ("gepa-prompt", "gepa-code"))
    for arm in ("one-shot", "gepa-prompt", "gepa-code", "trinity"):
        mailbox, final = run.out / "mailbox/banking77" / arm, run.points[arm][-1]
        assert final.author_requests == len([*mailbox.glob("*.request.md")]) and final.author_tokens
        assert (mailbox / "DONE").exists()


def test_trinity_never_overspends_and_its_control_gets_as_many_tokens(run):
    [full] = run.points["trinity"]
    assert 0 < full.actor_tokens <= SIZES["actor_tokens"]
    equal = run.points["bare-equal-tokens"][0].sealed_tokens
    assert all(equal[case] >= tokens for case, tokens in full.sealed_tokens.items())


def test_the_report_has_the_targets_and_the_transfer(run):
    text = report(run.plan, run.out)
    assert "| Ahead of the one-shot harness | missed | 0 (" in text
    assert "won 100% bare and 100% under Trinity's export" in text and "neither helps nor harms" in text


def test_a_repeated_look_is_stored_beside_the_first_and_warming_played_only_training_cases(run):
    assert run.warmed == 24 + 4 and not any("Ticket test" in text for text in run.actor.asked[: run.warmed])
    run.step("again")
    assert points_of(run.out / "banking77", "trinity") == run.points["trinity"]
    assert "| Not behind the one-shot harness | met | 0 (" in report(run.plan, run.out)


def test_a_report_refuses_a_folder_without_results_and_names_a_damaged_file(tmp_path):
    with pytest.raises(BadInput, match="no results"):
        main(parse(["report", str(tmp_path)]))
    (tmp_path / "bfcl/points").mkdir(parents=True)
    (tmp_path / "bfcl/points/bare.json").write_text("[{")
    with pytest.raises(BadInput, match=r"bare\.json is damaged"):
        main(parse(["report", str(tmp_path)]))


@pytest.mark.parametrize("arguments", ["run out --data no-such-folder", "report out --tasks bfcl"])
def test_options_that_cannot_work_are_refused_before_a_model_loads(arguments):
    with pytest.raises(SystemExit, match="2"):
        parse(arguments.split())


def test_a_run_does_not_go_on_under_another_plan(run):
    with pytest.raises(BadInput, match="another plan"):
        run.step("run", run.plan.model_copy(update={"seed": 1}))


@pytest.mark.parametrize(
    ("trinity", "half", "half_tokens", "met"),
    [(90, 60, 50, "yyyy"), (61, 60, 51, "nnyy"), (50, 59, 50, "nnnn")],
)
def test_targets_are_met_or_missed(trinity, half, half_tokens, met):
    wins = {("bare", None): 30, ("one-shot", None): 50, ("modules-only", None): 55, ("gepa-prompt", 1): 40}
    wins |= {("gepa-code", 1): 60, ("trinity", 0.5): half, ("trinity", 1): trinity}
    found = {}
    for (arm, share), won in wins.items():
        cases, tokens = {str(n): n < won for n in range(100)}, half_tokens if share == 0.5 else 100
        found[arm, share] = [Point(arm=arm, actor_tokens=tokens, won=cases, sealed_tokens={})]
    rows = [*targets({"a": found, "b": found})][2:6]
    assert "".join("y" if "| met |" in row else "n" for row in rows) == met


def test_a_store_drops_a_line_that_a_kill_cut_short(tmp_path):
    (file := tmp_path / "store").write_text('["a", 1]\n["b", 2')

    async def three():
        return 3

    assert [asyncio.run(Store(file).once(key, three)) for key in "ab"] == [1, 3]
    assert file.read_text() == '["a", 1]\n["b", 3]\n'


def test_the_plan_seals_a_hundred_cases_of_each_task():
    plan = Plan.read(PLAN)
    assert plan.arms == ARMS and [task.sealed_cases >= 100 for task in plan.tasks.values()] == [True] * 3
