"""Exports: in the user's own program, under evaluation, and as the start of more training."""

import asyncio
import gc
import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import trinity
from tests.support import projects
from tests.support.projects import TASKS, rows, run, write_project
from tests.support.server import follower, last_text, nonsense
from trinity.core.errors import BadInput
from trinity.harness.export import read_export, write_export
from trinity.reports.metrics import measure
from trinity.stages.pipeline.exports import export_of

NUMBER = {"type": "integer"}

PROGRAM = """
import json, sys, trinity

played = []
with trinity.load("moved", model={"provider": "openai", "model": "m", "base_url": sys.argv[1]}) as agent:
    for task, steps in json.load(sys.stdin):
        episode = agent.start(task)
        played.append([episode.act(step["observation"]["text"], step["action_schema"]) for step in steps])
print(json.dumps([played, sorted({"prefect", "torch", "duckdb"} & set(sys.modules))]))
"""


@pytest.fixture(scope="module")
def exported(reference, tmp_path_factory):
    folder = tmp_path_factory.mktemp("export") / "export"
    assert projects.trinity("export", reference.run, "--out", folder).returncode == 0
    return folder


def obedient(request):
    """Takes the router's first offer, and as actor the last number of a note."""
    if "turn" not in request:
        return '{"harness": "A"}'
    return {"action": int(request["turn"]["notes"][-1].split()[-1]) if request["turn"]["notes"] else 0}


def test_an_export_acts_as_in_the_run_from_another_folder_and_a_bare_environment(reference, exported, server, tmp_path):
    shutil.copytree(exported, tmp_path / "moved")
    routed = "SELECT task, trajectory FROM episodes JOIN choices USING (task, harness) WHERE pool = 'test'"
    episodes = [(task, json.loads(steps)) for task, steps in rows(reference.run, routed)]
    result = subprocess.run(
        [sys.executable, "-W", "error", "-c", PROGRAM, server.url],
        input=json.dumps(episodes),
        cwd=tmp_path,
        env={"PATH": str(shutil.which("bwrap")).rpartition("/")[0]},
        capture_output=True,
        text=True,
    )
    actions = [[step["decision"]["action"] for step in steps] for _, steps in episodes]
    assert (result.stderr, json.loads(result.stdout), len(actions)) == ("", [actions, []], 36)
    assert all(request in reference.requests for request in server.requests)


def test_a_new_task_is_routed_once_by_its_first_observation(exported):
    asked = []
    with trinity.load(exported, obedient, router=lambda request: asked.append(request) or obedient(request)) as agent:
        episodes = [agent.start("Add up a bill.") for _ in range(2)]
        assert [each.act(trinity.Observation(text="Pay 20 + 3."), NUMBER) for each in episodes] == [23, 23]
        assert (episodes[0].harness, episodes[0].notes, len(asked)) == ("calculator", ["20 + 3 = 23"], 1)
        assert episodes[0].act("Now 4 + 4.") == 8 and agent.tasks == [task["id"] for task in TASKS]


def test_a_new_task_runs_bare_with_a_warning_if_the_router_cannot_choose(exported):
    with trinity.load(exported, lambda _: {"action": 42}) as agent, pytest.warns(match="so it runs bare"):
        assert ((episode := agent.start("summs")).act("1 + 1", NUMBER), episode.harness) == (42, "bare")


def test_it_works_from_threads_and_inside_an_event_loop(exported):
    async def inside():
        return agent.start("sums").act("1 + 1", NUMBER)

    with trinity.load(exported, obedient) as agent, ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda n: agent.start("sums").act(f"{n} + 1", NUMBER), range(8))) == [*range(1, 9)]
        assert asyncio.run(inside()) == 2


def test_a_dropped_episode_hands_its_sandbox_back(exported):
    with trinity.load(exported, obedient) as agent:
        for _ in range(20):
            agent.start("sums").act("1 + 1", NUMBER)
        gc.collect()
        assert len(agent._here.background.stacks) + len(agent._here.sandbox._idle) < 10


def test_mistakes_are_clear_errors(exported):
    with trinity.load(exported, lambda _: "junk") as agent:
        episode = agent.start("sums")
        for schema, told in (
            (None, "needs an action_schema"),
            ({"type": 3}, "not a JSON Schema"),
            (NUMBER, "no valid action"),
            (NUMBER, "is over"),
        ):
            with pytest.raises(trinity.TrinityError, match=told):
                episode.act("1 + 1", schema)
    with pytest.raises(trinity.TrinityError, match="is closed"):
        agent.start("sums").act("1 + 1", NUMBER)
    with pytest.raises(trinity.TrinityError, match="provider:name"):
        trinity.load(exported, {"model": "m"})


@pytest.mark.parametrize(
    ("file", "old", "new", "told"),
    [
        ("modules/*.py", "def run", "def walk", "is not the module that was trained"),
        ("export.json", "def run", "def walk", "is not the one that was tested"),
        ("export.json", '"version": 5', '"version": 6', "Upgrade Trinity"),
        ("export.json", '"id": "calculator"', '"id": "../calculator"', "is damaged"),
        ("export.json", "{", "", "is damaged"),
    ],
)
def test_an_edited_export_is_refused(exported, tmp_path, file, old, new, told):
    [path] = shutil.copytree(exported, tmp_path / "copy").glob(file)
    path.write_text(path.read_text().replace(old, new, 1))
    with pytest.raises(BadInput, match=told):
        read_export(tmp_path / "copy")


def test_an_export_overwrites_nothing_and_needs_sealed_training(reference, exported, finished):
    with pytest.raises(BadInput, match="already exists"):
        write_export(export_of(reference.run), exported)
    for stage in ("route", "train"):
        shutil.rmtree(finished / stage)
    with pytest.raises(BadInput, match="no sealed train stage"):
        export_of(finished)


def evaluate(exported, project, out):
    return run(project, out, ["discover", "evaluate"], given={"export": read_export(exported).as_json()})


def test_evaluate_measures_new_cases_with_no_training(reference, exported, server, tmp_path):
    tasks = [
        TASKS[0] | {"cohort": "unseen"},
        {"id": "new", "cohort": "unseen", "options": {"kind": "sum", "top": 9000}},
    ]
    project = write_project(tmp_path / "p", server.url, tasks=tasks, seed=1)
    result = projects.trinity("evaluate", exported, project, "--out", folder := tmp_path / "run")
    assert result.returncode == 0 and "The trained agent is better" in result.stdout, result.stderr
    metrics = measure([folder])
    assert ([score.trained for score in metrics.scores], metrics.warnings) == ([1, 1], [])
    assert rows(folder, "SELECT task FROM calls WHERE role <> 'actor'") == [("new",)]
    assert not {*rows(folder, "SELECT case_id FROM episodes")} & {*rows(reference.run, "SELECT case_id FROM episodes")}
    assert projects.trinity("verify", folder, "--replay").returncode == 0
    with pytest.raises(BadInput, match="both a training run and an evaluation"):
        run(write_project(project, server.url), folder)


def test_another_actor_may_gain_nothing_and_old_cases_are_named_as_old(exported, server, tmp_path):
    server.policy = nonsense
    metrics = measure(
        [evaluate(exported, write_project(tmp_path / "p", server.url, model={"model": "deaf"}), tmp_path / "run")]
    )
    assert metrics.overall.verdict == "unclear" and "36 of the 36 cases were tested before" in metrics.warnings[0]


def test_no_case_that_an_export_trained_on_is_ever_tested(reference, exported, server, tmp_path):
    project = write_project(tmp_path / "p", server.url, tasks=TASKS[:1], evaluation={"instances": 30})
    tested = {*rows(evaluate(exported, project, tmp_path / "run"), "SELECT case_id FROM episodes")}
    assert len(tested) == 30 and not tested & {
        *rows(reference.run, "SELECT case_id FROM episodes WHERE pool <> 'test'")
    }


def test_a_later_project_starts_from_an_export_through_the_gate(exported, server, tmp_path):
    training = {"iterations": 1, "gate_pairs": 12, "start_from": str(exported)}
    folder = run(write_project(tmp_path / "p", server.url, seed=1, training=training), tmp_path / "run")
    assert rows(folder, "SELECT change, module, kept FROM gates") == [("inherit", "calculator", True)]
    [measured] = measure([folder]).runs
    assert (measured.baseline, measured.overall.gain, measured.overall.same_agent) == ("today", 0, True)
    assert read_export(exported).trained_on.keys() < export_of(folder).trained_on.keys()


def test_an_exports_router_is_asked_as_its_runs_author_was(reference, exported, server):
    in_run = next(each for each in reference.requests if "You are the analyst" in last_text(each))
    server.policy = lambda body: "Hm." if len(body["messages"]) == 2 and len(server.requests) == 1 else follower(body)
    with trinity.load(exported, {"provider": "openai", "model": "m", "base_url": server.url}) as agent:
        assert agent.start("other sums").act("What is 1 + 2?", {"type": "integer"}) == 3
    first, again = server.requests[:2]
    own = {"messages": 0, "response_format": 0}
    assert first["messages"][0] == in_run["messages"][0] and first | own == in_run | own
    assert last_text(again).startswith("That reply was not used")
