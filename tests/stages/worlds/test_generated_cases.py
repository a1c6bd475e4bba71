"""Generated cases, with a scripted Creator and reviewer."""

import asyncio
import base64
import io
import json
import re
import tomllib
from pathlib import Path
from types import SimpleNamespace

import pytest
import tomli_w
from PIL import Image

import trinity
from tests.support import shop_agents as agents
from tests.support.author import in_turn, prompt_of
from tests.support.one_stage import in_stage, world_request
from tests.support.projects import IN_TURN, rows, run
from tests.support.reader import Reader, draft, move, search_project
from tests.support.server import ModelServer, follower, last_text, schema_of
from trinity.cli.report import print_metrics
from trinity.core.errors import LimitReached
from trinity.core.progress import Progress
from trinity.ledger.run import WHOLE_RUN, verified
from trinity.reports.metrics import measure
from trinity.reports.page import page_of
from trinity.stages.discover.register import Register
from trinity.stages.discover.splits import Quotas, split_task
from trinity.stages.pipeline.exports import export_of
from trinity.stages.pipeline.replay import replay
from trinity.stages.train.worlds.case_audits import RealCases
from trinity.stages.train.worlds.case_creator import CaseCreator
from trinity.stages.train.worlds.creator import CreatorMemory, NoWorld, WorldChecks

TRAINING = WHOLE_RUN[:4]
SUM = re.compile(r"(\d+) (?:\+|plus) (\d+)")
SECRET = "Before the heron leaves the quarry at dawn, what is 811 plus 977?"
PLANTED = {
    "wrong label": {"case": {"question": "Kindly total 5 plus 6 for me.", "answer": "12"}},
    "unwinnable": {"case": {"question": "Now add up 7 plus 9, please.", "answer": "16"}, "solution": [17]},
    "near copy": {"case": {"question": SECRET.lower().replace("what is", "what's"), "answer": "1788"}},
    "repeat": {"case": {"question": "Sum 100 plus 0", "answer": "100"}},
    "other keys": {"case": {"row": 13}},
    "no number": {"case": {"question": "What is 1 plus 1?", "answer": "two"}},
}
SOUND = (
    "[{'aspect': word, 'case': {'question': f'{word} {a} plus {n}', 'answer': str(a + n)}} "
    "for n, word in enumerate(['Sum', 'Total', 'Compute']) for a in range(START, START + 70, 7)]"
)
#: It knows only the wording of the practice cases.
NARROW = draft()
WIDE = draft(NARROW["source"].replace(r"\+", r"(?:\+|plus)"))
EXAMPLES = [{"id": "similar_examples", "parameters": ""}]


def program(*planted, sound=SOUND, start=100):
    listed = [{"aspect": "Sum"} | PLANTED[name] for name in planted]
    return {
        "name": "wordings",
        "idea": "<b>Other</b> words.",
        "source": f"START = {start}\ndef cases():\n    return {sound} + {listed}",
    }


def add_up(line):
    return str(sum(map(int, SUM.search(line).groups())))


class Team:
    """The Creator gives its programs in turn, and the reviewer takes the action `solve(line)` in each case."""

    def __init__(self, programs, *moves, solve=add_up, actor=follower):
        self._programs, self._solve, self._made = in_turn(*programs), solve, {}
        self.reader, self.created, self.reviewed = Reader(*moves, actor=actor), [], []

    def __call__(self, body):
        fields = (schema_of(body) or {}).get("properties", {})
        if "idea" in fields:
            if (prompt := prompt_of(body)) not in self._made:
                self.created.append(prompt)
                self._made[prompt] = self._programs(None)
            return json.dumps(self._made[prompt])
        if "working" in fields:
            self.reviewed.append(body)
            cases = re.findall(r"^(\d+)\. (.*)", prompt_of(body).partition("# The cases")[2], re.MULTILINE)
            return json.dumps(
                {"working": "", "actions": [{"case": int(n), "action": self._solve(line)} for n, line in cases]}
            )
        return self.reader(body)


def data_project(folder, url, cases=None, options=None, **tables):
    train = [{"question": f"What is {a} + {2 * a}?", "answer": 3 * a, "split": "train"} for a in range(11, 23)]
    test = [{"question": f"Give {a} plus {a + 9}.", "answer": 2 * a + 9, "split": "test"} for a in range(500, 590, 9)]
    cases = cases or [*train, {"question": SECRET, "answer": 1788, "split": "test"}, *test]
    folder.mkdir(exist_ok=True)
    (folder / "cases.jsonl").write_text("".join(json.dumps(each) + "\n" for each in cases))
    options = {"path": "cases.jsonl", "scorer": "number"} | (options or {})
    task = {"id": "sums", "driver": "dataset", "options": options, "split": "split", "action_budget": 1}
    training = {"max_episodes": 150, "max_proposals": 4, "world_attempts": 2, "worlds": "cases"}
    training |= tables.pop("training", {})
    return search_project(
        folder,
        url,
        tasks=[task],
        training=training,
        authoring={"max_tokens": 4000} | tables.pop("authoring", {}),
        **tables,
    )


def worlds_of(out):
    return json.loads((out / "train/training-complete.json").read_bytes())["search"].get("worlds", [])


def create(project):
    """Have the Creator write one world, outside any run. Returns its cases, refusals and problem, as a run does."""

    async def work(context):
        request = await world_request(context, WorldChecks(shortcuts=True, review=True, validation=False))
        pools, _ = await split_task(context.project, request.driver, Register(context.project), Quotas(6, 6, 6, 0))
        creator = CaseCreator(request, CreatorMemory(), await RealCases.of(request.driver, pools, []), 0)
        try:
            return {"cases": len((await creator.build()).cases), "refused": creator.summary().refused}
        except NoWorld as problem:
            return {"problem": str(problem)}

    return in_stage(project, work)


def team():
    programs = [program(*PLANTED), program(start=1000)]
    return Team(programs, move(modules=[NARROW]), move(base="1", modules=[WIDE]))


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """Practice has one wording, and the test another. Tests must not change it."""
    folder = tmp_path_factory.mktemp("generated")
    with ModelServer(scripted := team()) as server:
        out = run(data_project(folder / "p", server.url), folder / "run")
        return SimpleNamespace(run=out, team=scripted, requests=server.requests)


def test_generated_cases_break_a_module_that_knows_one_wording_and_rank_its_repair(trained):
    assert "in a model-written world" in trained.team.reader.prompts[1].partition("# Fresh episodes")[2]
    assert measure([trained.run]).overall.trained == 1
    worlds = worlds_of(trained.run)
    assert [each["cases"] for each in worlds] == [30, 30] and worlds[0]["delivered"] == [2]
    asyncio.run(replay(verified(trained.run), Progress()))


def test_without_worlds_that_module_is_delivered_as_it_was(server, tmp_path):
    server.policy = scripted = team()
    out = run(data_project(tmp_path / "p", server.url, training={"world_attempts": 0}), tmp_path / "run")
    assert measure([out]).overall.trained == 0 and not scripted.created


def test_a_change_for_a_world_is_judged_on_cases_of_it_that_its_author_never_saw(trained):
    played = "SELECT trajectory->>'$[0].observation.text' FROM episodes WHERE address LIKE '%built=1%' AND harness = "
    [(harness,)] = rows(trained.run, "SELECT harness FROM candidates WHERE number = 2")
    texts = {text for (text,) in rows(trained.run, f"{played} '{harness}'")}
    unread = [text for text in texts if not any(f'{text}"' in prompt for prompt in trained.team.reader.prompts)]
    assert (len(texts), len(unread)) == (30, 15)


def test_a_change_that_wins_a_world_and_loses_real_cases_is_rejected(server, tmp_path):
    only_new_wording = draft(NARROW["source"].replace(r"\+", "plus"))
    server.policy = Team([program()], move(modules=[NARROW]), move(base="1", modules=[only_new_wording]))
    out = run(data_project(tmp_path / "p", server.url), tmp_path / "run", TRAINING)
    assert "does worse than its parent on" in rows(out, "SELECT problem FROM candidates WHERE number = 2")[0][0]
    assert export_of(out).routing.candidates[-1].harness.modules[0].source == NARROW["source"]


def test_by_default_a_small_run_on_text_cannot_afford_a_world(server, tmp_path):
    server.policy = scripted = team()
    out = run(data_project(tmp_path / "p", server.url, training={"worlds": "any"}), tmp_path / "run", TRAINING)
    assert export_of(out).routing.candidates[-1].harness.label == "adder" and not scripted.created


def test_by_default_pictures_get_a_world_and_the_text_beside_them_none(server, tmp_path):
    server.policy = Team([program() | {"source": ""}])
    project = data_project(tmp_path / "p", server.url, training={"worlds": "any"})
    with (project / "pictures.jsonl").open("w") as file:
        for shade in range(30):
            Image.new("RGB", (2, 2), (8 * shade, 0, 0)).save(project / f"{shade}.png")
            print(json.dumps({"question": "How red?", "answer": 1000 + shade, "image": f"{shade}.png"}), file=file)
    tables = tomllib.loads((project / "trinity.toml").read_text())
    options = {"path": "pictures.jsonl", "images": "image", "scorer": "number"}
    tables["tasks"].append({"id": "pictures", "driver": "dataset", "options": options, "action_budget": 1})
    (project / "trinity.toml").write_text(tomli_w.dumps(tables))
    assert [each["task"] for each in worlds_of(run(project, tmp_path / "run", TRAINING))] == ["pictures"]


def test_each_planted_case_is_refused_by_a_named_audit(trained):
    refused = rows(
        trained.run, "SELECT instance, refused_by FROM generated_cases WHERE world = 1 AND refused_by NOTNULL"
    )
    audits = {name: audit for name in PLANTED for case, audit in refused if json.loads(case) == PLANTED[name]["case"]}
    assert audits == {
        "wrong label": "answer confirmed",
        "unwinnable": "can be won",
        "near copy": "no near copy",
        "repeat": "no repeat",
        "other keys": "same form",
        "no number": "runs",
    }


def test_no_model_reads_a_near_copy_or_a_held_out_case_and_the_reviewer_no_generated_answer(trained):
    early = str(rows(trained.run, "SELECT text FROM prompts WHERE address NOT LIKE 'route/%'"))
    assert "heron" not in early and "Give 5" not in early
    gate = [
        each
        for (each,) in rows(
            trained.run, "SELECT trajectory->>'$[0].observation.text' FROM episodes WHERE pool = 'gate'"
        )
    ]
    assert gate and not any(
        each in text for each in gate for text in [*trained.team.created, str(trained.team.reviewed)]
    )
    solved = prompt_of(trained.team.reviewed[0])
    assert "Total 107 plus 1" in solved and "108" not in solved


def test_a_refusal_is_the_same_whether_or_not_a_case_was_near_a_test_case(server, tmp_path):
    def refusal(name, question):
        cases = [{"question": f"What is {a} + 1?", "answer": a + 1, "split": "train"} for a in range(12)]
        cases += [{"question": each, "answer": 1788, "split": "test"} for each in (question, "Name the year.")]
        server.policy = scripted = Team([program("near copy", "wrong label", sound="[]"), program()])
        refused = create(data_project(tmp_path / name, server.url, cases))["refused"]
        return scripted.created[1], refused

    (near, refused), (far, other) = refusal("near", SECRET), refusal("far", "When was the colony founded?")
    assert "no near copy" in refused and "no near copy" not in other
    assert near == far and "failed 'answer confirmed'" in near and "the audit 'coverage' failed" in near


def test_once_a_world_is_mastered_the_creator_aims_at_the_harness_that_mastered_it(trained):
    first, second = (each.partition("# How the agent plays now")[2] for each in trained.team.created)
    assert NARROW["source"].strip() in first and WIDE["source"].strip() in second


def test_no_generated_case_is_tested_and_an_export_keeps_them_out_of_later_tests(trained):
    generated = {each for (each,) in rows(trained.run, "SELECT case_id FROM generated_cases WHERE case_id NOTNULL")}
    export = export_of(trained.run)
    assert {export.trained_on[each] for each in generated} == {"world"} and not generated & {*export.tested_on}


def test_a_run_that_is_stopped_again_and_again_pays_once_and_ends_the_same(trained, server, tmp_path):
    server.policy = team()
    for cap in (9, 40):
        with pytest.raises(LimitReached):
            run(data_project(tmp_path / "p", server.url, limits={"max_calls": cap + 22}), tmp_path / "run")
    out = run(data_project(tmp_path / "p", server.url), tmp_path / "run")
    assert len(server.requests) == len(trained.requests) and worlds_of(out) == worlds_of(trained.run)


def test_generated_examples_are_labelled_and_a_leader_gets_the_new_ones(server, tmp_path):
    def needs_examples(body):
        """The search would remove examples that made no difference."""
        return follower(body) if "Similar cases" in str(body) else '{"answer": 0}'

    programs = [program(), program(start=1000)]
    server.policy = Team(programs, move(modules=[WIDE | {"id": "z"}], starters=EXAMPLES), actor=needs_examples)
    out = run(data_project(tmp_path / "p", server.url), tmp_path / "run", TRAINING)
    examples = export_of(out).routing.candidates[-1].harness.examples.cases
    assert {each.model_written for each in examples if "plus" in each.text} == {True}
    assert {each.model_written for each in examples if "+" in each.text} == {False}
    [_, (summary,)] = rows(out, "SELECT summary FROM candidates WHERE origin = 'examples' ORDER BY number")
    assert "60 model-written" in summary and worlds_of(out)[0]["examples"] == 30


@pytest.mark.parametrize(
    ("source", "problem"),
    [
        ("def cases(): return [3]", "something other than cases"),
        ("import time\ndef cases(): return [{'aspect': str(time.time_ns()), 'case': {}}]", "run again"),
        ("def cases(): return [{'aspect': 'a', 'case': {'question': 'x' * 10**6}}]", "larger than 500,000 bytes"),
        (program(sound=SOUND.replace("'aspect': word", "'aspect': 'one'"))["source"], "3 aspects or more"),
        (
            program(sound=SOUND.replace("{a} plus {n}", "{a} plus {900 - a}").replace("a + n", "900"))["source"],
            "same actions",
        ),
        ("", "the author wrote no cases"),
    ],
)
def test_a_set_that_cannot_be_used_is_refused_with_its_reason(server, tmp_path, source, problem):
    server.policy = Team([program() | {"source": source}])
    assert re.search(problem, create(data_project(tmp_path / "p", server.url))["problem"])


def test_the_search_goes_on_after_a_refused_set(server, tmp_path):
    server.policy = Team([program() | {"source": "def cases(): return 1 / 0"}], move(modules=[NARROW]))
    project = data_project(tmp_path / "p", server.url, training={"world_attempts": 1, "max_episodes": 50})
    [world] = worlds_of(out := run(project, tmp_path / "run", TRAINING))
    assert re.search("the program .*ZeroDivisionError", world["problem"])
    assert export_of(out).routing.candidates[-1].harness.label == "adder"


def test_a_task_that_may_act_on_a_live_back_end_gets_no_generated_cases(server, tmp_path):
    server.policy = scripted = team()
    project = data_project(tmp_path / "p", server.url, training={"max_proposals": 1, "max_episodes": 20})
    file = project / "trinity.toml"
    file.write_text(file.read_text().replace('"action_budget"', '"replayable" = false, "action_budget"'))
    assert not worlds_of(run(project, tmp_path / "run", TRAINING)) and not scripted.created


DOTS = """
import random
from PIL import Image

def draw(count, seed):
    image = Image.new("RGB", (16, 16))
    for place in random.Random(seed).sample(range(256), count):
        image.putpixel(divmod(place, 16), (255, 0, 0))
    return image

def cases():
    for seed in [*range(100, 112), 13]:
        case = {"question": "How many dots?", "answer": str(seed % 5 + 1), "images": [draw(seed % 5 + 1, seed)]}
        yield {"aspect": str(seed % 4), "case": case}
    yield {"aspect": "0", "case": case | {"images": ["0.png"]}}
"""


def test_drawn_cases_are_solved_from_their_pictures_and_can_name_no_file(server, tmp_path):
    exec(DOTS, drawing := {})
    (folder := tmp_path / "p").mkdir()
    cases = []
    for seed in range(16):
        drawing["draw"](seed % 5 + 1, seed).save(folder / f"{seed}.png")
        cases.append(
            {
                "question": "How many dots?",
                "answer": seed % 5 + 1,
                "image": f"{seed}.png",
                "split": "test" if seed > 11 else "train",
            }
        )

    def count(line):
        urls = re.findall(r"base64,([^\"]+)", json.dumps(scripted.reviewed[-1]))
        image = Image.open(io.BytesIO(base64.b64decode(urls[int(re.search(r"image (\d+)", line)[1]) - 1])))
        return str(256 - image.getchannel("R").histogram()[0])

    server.policy = scripted = Team([program() | {"source": DOTS}], solve=count)
    project = data_project(
        folder, server.url, cases, {"images": "image"}, limits={"concurrency": 1}, authoring={"images": 5}
    )
    [world] = worlds_of(run(project, tmp_path / "run", TRAINING))
    assert (world["cases"], world["refused"], len(scripted.reviewed)) == (12, {"no near copy": 1, "runs": 1}, 3)
    assert "their images are not shown" in prompt_of(scripted.reviewed[0])
    # It takes two tasks to be analysed.
    task = {"driver": "dataset", "options": {"path": "cases.jsonl", "images": "image"}, "split": "split"}
    tasks = [task | {"id": name} for name in ("dots", "spots")]
    search_project(folder, server.url, tasks=tasks, authoring={"max_tokens": 4000, "images": 5})
    run(folder, tmp_path / "analysed", WHOLE_RUN[:3])
    # The analyst, the reviewer of its claims, the Creator and the author each get the images that their prompts name.
    named = [each for each in server.requests if "(See image" in prompt_of(each)]
    assert {"behaviours", "supported", "idea", "action"} <= {
        key for each in named for key in schema_of(each)["properties"]
    }
    assert all(prompt_of(each).count("(See image") == json.dumps(each).count("base64,") for each in named)


SHOP = """
def cases():
    for n, (status, change) in enumerate([("pending", {"status": "cancelled"}), ("shipped", {})] * 6):
        order = dict(id=9000 + 37 * n, email=f"c{n}@example.com", status=status, dollars=n, days_since_delivery=None)
        order |= {"final_sale": 0, "address": "1 Quay"}
        case = {"message": f"Drop {order['id']}", "order": order, "change": {} if n == 0 else change, "why": ""}
        yield {"aspect": str(n % 3), "case": case}
"""


def test_a_driver_with_tools_gets_cases_that_the_reviewer_plays_step_by_step(server, tmp_path):
    def serve(line):
        tool = ["get_order", "cancel_order" if "pending" in line else "", ""][line.count("You did")]
        arguments = {"order_id": int(re.search(r"Drop (\d+)", line)[1])}
        return json.dumps({"tool": tool, "arguments": arguments}) if tool else "Bye."

    def actor(body):
        return json.dumps({"answer": "No."})

    server.policy = scripted = Team([program() | {"source": SHOP}], solve=serve, actor=actor)
    driver = f"{Path(trinity.__file__).parents[1]}/examples/support/shop.py:Support"
    task = {"id": "shop", "driver": driver, "action_budget": 4, "split": {"practice": 10, "gate": 10, "test": 10}}
    project = search_project(
        tmp_path / "p",
        server.url,
        tasks=[task],
        model={"native_tools": False},
        training={"world_attempts": 1},
        authoring={"max_tokens": 4000},
    )
    world = create(project)
    assert (world["cases"], world["refused"], len(scripted.reviewed)) == (11, {"answer confirmed": 1}, 3)
    assert "get_order" in scripted.created[0] and "Look an order up." in prompt_of(scripted.reviewed[0])


def own_agent(case, llm):
    with agents.openai_client(llm) as client:
        messages = [{"role": "user", "content": case["question"]}]
        return client.chat.completions.create(model=llm.model, messages=messages).choices[0].message.content


@pytest.mark.parametrize("asked", [False, True])
def test_an_own_agent_that_can_have_no_world_is_told_so_only_if_one_was_asked_for(server, tmp_path, asked):
    def policy(body):
        if schema_of(body):
            return scripted(body)
        return add_up(last_text(body)) if "Add up." in str(body) else "No idea."

    scripted, server.policy = Team([], move(system_prompt="Add up.")), policy
    cases = [{"question": f"What is {a} + 4?", "answer": str(a + 4)} for a in range(16)]
    model = {"provider": "openai", "model": "weak", "base_url": server.url}
    settings = {"task": {"replayable": False}, "training": {"worlds_first": asked}}
    result = trinity.optimize(own_agent, cases, model=model, max_episodes=90, settings=settings, out=tmp_path / "run")
    assert result.trained == 1
    assert ["own agent cannot play" in each["problem"] for each in worlds_of(result.run)] == [True] * asked


def test_optimize_gets_cases_that_the_reviewer_wins_through_the_users_own_agent(server, tmp_path, monkeypatch):
    def policy(body):
        if schema_of(body):
            return scripted(body)
        return add_up(last_text(body)) if body["model"] == "strong" or "Add up." in str(body) else "No idea."

    monkeypatch.chdir(tmp_path)
    sound = SOUND.replace("START + 70", "START + 28")
    scripted, server.policy = (
        Team([program("wrong label", "near copy", sound=sound)], move(system_prompt="Add up.")),
        policy,
    )
    cases = [{"question": f"What is {a} + 4?", "answer": str(a + 4), "part": "train"} for a in range(12)]
    cases += [{"question": each, "answer": add_up(each), "part": "test"} for each in (SECRET, "And 70 + 3?")]
    weak, strong = ({"provider": "openai", "model": name, "base_url": server.url} for name in ("weak", "strong"))
    settings = {"task": {"split": "part"}, "training": IN_TURN | {"max_proposals": 1, "worlds_first": True}}
    result = trinity.optimize(own_agent, cases, model=weak, author=strong, max_episodes=70, settings=settings)
    [world] = worlds_of(result.run)
    assert (world["cases"], world["refused"], result.trained) == (12, {"answer confirmed": 1, "no near copy": 1}, 1)
    assert rows(result.run, "SELECT count(*) FROM calls WHERE stage = 'train' AND role = 'reviewer'") == [(13,)]
    assert rows(result.run, "SELECT count(*) <= 70 FROM episodes WHERE stage <> 'route'") == [(True,)]


def test_the_reports_say_what_each_world_cost_and_what_came_of_it(trained, capsys):
    worlds = measure([trained.run]).runs[0].search.worlds
    [(calls,)] = rows(
        trained.run,
        "SELECT count(*) FROM calls WHERE stage = 'train' AND "
        "(role = 'reviewer' OR reply LIKE '%wordings%' OR split_part(split_part(address, 'case=', 2), '/', 1) "
        "IN (SELECT case_id FROM generated_cases))",
    )
    [(episodes,)] = rows(trained.run, "SELECT count(*) FROM episodes WHERE pool = 'world' AND stage = 'train'")
    assert sum(each.usage.calls for each in worlds) == calls and sum(each.episodes for each in worlds) == episodes > 0
    assert sum(each.usage.monetary_cost for each in worlds) == pytest.approx(calls * 150e-6)
    print_metrics([trained.run])
    assert re.search("Worlds.*model-written", capsys.readouterr().out, re.DOTALL)
    page = page_of([trained.run])
    assert "30 model-written cases (refused: 1 by" in page and "It cost $0.0" in page and "1 delivered" in page
    assert "&lt;b&gt;Other" in page and "<b>Other" not in page
