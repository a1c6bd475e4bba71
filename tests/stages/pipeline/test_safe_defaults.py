"""For drivers and data sets too, a verdict is for the task as it is now, on new cases, against what is served."""

import json
import shutil

import pytest

import trinity
from tests.support.projects import PLAIN_DRIVER, TASKS, run, write_project
from tests.support.reader import Reader, draft, move, search_project
from tests.support.server import ModelServer
from trinity.cli.report import export_run
from trinity.core.errors import BadInput, Outage
from trinity.harness.export import read_export
from trinity.reports.metrics import measure

EVALUATION = ["discover", "evaluate"]
#: Its scorer reads a file, of which its fingerprint says nothing.
WITH_A_FILE = PLAIN_DRIVER.replace("action == session.state", 'action == session.state + int(open("offset").read())')


def with_a_file(folder, server):
    server.policy = Reader(move(modules=[draft()]))
    project = search_project(folder / "p", server.url, driver=WITH_A_FILE, training={"max_episodes": 20})
    (project / "offset").write_text("0")
    return project


@pytest.fixture(scope="module")
def sealed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sealed")
    with ModelServer() as server:
        assert measure([run(with_a_file(folder, server), folder / "run")]).overall.verdict == "better"
    return folder


@pytest.fixture
def trained(sealed, server, tmp_path):
    """A project, whose finished run is in `tmp_path / "run"`."""
    return with_a_file(shutil.copytree(sealed, tmp_path, dirs_exist_ok=True), server)


def test_an_edit_to_a_file_that_a_driver_reads_is_noticed(trained, tmp_path):
    (trained / "offset").write_text("1000")
    with pytest.raises(BadInput, match=r"in a case of sums, the score was \"1\.0\" and is now \"0\.0\""):
        run(trained, tmp_path / "run", ["route"])
    assert measure([run(trained, tmp_path / "run")]).overall.trained == 0


def test_a_scorer_that_is_down_is_no_edit_and_gives_no_verdict_until_it_is_back(trained, server, tmp_path):
    paid = len(server.requests)
    (trained / "offset").unlink()
    with pytest.raises(Outage, match="A test case of sums could not be played again"):
        run(trained, tmp_path / "run")
    (trained / "offset").write_text("0")
    assert measure([run(trained, tmp_path / "run")]).overall.verdict == "better"
    assert len(server.requests) == paid and not [*(tmp_path / "run").glob("earlier-*")]


def test_an_evaluation_compares_with_what_is_served_today(trained, server, tmp_path):
    export_run(tmp_path / "run", tmp_path / "live")
    given = {"export": read_export(tmp_path / "live").as_json()}
    search_project(trained, server.url, driver=WITH_A_FILE, training={"start_from": "../live"}, seed=1)
    score = measure([run(trained, tmp_path / "again", EVALUATION, given=given)]).overall
    assert (score.base, score.gain, score.same_agent) == (1, 0, True)


def test_an_evaluation_with_another_model_is_exported_for_that_model(trained, server, tmp_path, caplog):
    export_run(tmp_path / "run", tmp_path / "live")
    given = {"export": read_export(tmp_path / "live").as_json()}
    search_project(trained, server.url, driver=WITH_A_FILE, model={"model": "next"}, seed=1)
    export_run(run(trained, tmp_path / "again", EVALUATION, given=given), tmp_path / "new")
    old, new = read_export(tmp_path / "live"), read_export(tmp_path / "new")
    assert (new.served("sums"), new.tested.verdict, new.trained_on) == (old.served("sums"), "better", old.trained_on)
    trinity.load(tmp_path / "new", {"provider": "openai", "model": "next", "base_url": server.url}).close()
    assert caplog.text == ""


def pools_of(server, tmp_path, rows, options=(), **task):
    task |= {"id": "t", "driver": "dataset", "options": {"path": "rows.jsonl", **dict(options)}}
    project = write_project(tmp_path / "p", server.url, tasks=[task], training={})
    (project / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    handoff = json.loads((run(project, tmp_path / "run", ["discover"]) / "discover/handoff.json").read_text())
    return [[rows[case["instance"]["row"] - 1] for case in pool] for pool in handoff["pools"]["t"].values()]


def test_retyped_rows_of_a_data_set_are_used_once(server, tmp_path):
    forms = ["What is {} and 4 in all?", "what is {} and 4 in all", "Hello, what is {} and 4 in all?"]
    rows = [{"question": form.format(number), "answer": number + 4} for number in range(30) for form in forms]
    assert sorted(row["answer"] for pool in pools_of(server, tmp_path, rows) for row in pool) == [*range(4, 34)]


@pytest.mark.parametrize(("question", "cases"), [("Which is word {}?", 30), ("Which word is the longest?", 60)])
def test_other_wrong_choices_make_a_new_case_only_if_the_choices_are_the_question(server, tmp_path, question, cases):
    rows = [
        {"question": question.format(number), "answer": f"word {number}", "choices": choices}
        for number in range(30)
        for choices in ([f"word {number}", "a"], ["a", f"word {number}"], [f"word {number}", "b"])
    ]
    assert sum(map(len, pools_of(server, tmp_path, rows, {"choices": "choices"}))) == cases


def test_a_data_sets_group_stays_in_one_pool(server, tmp_path):
    rows = [{"question": f"What is {number} + 4?", "answer": number + 4, "Page": number // 3} for number in range(60)]
    pages = [{row["Page"] for row in pool} for pool in pools_of(server, tmp_path, rows, group="page")]
    assert all(pages) and sum(map(len, pages)) == len(set().union(*pages))


def test_a_drivers_listed_cases_under_other_ids_are_used_once(server, tmp_path):
    listed = """    def load_benchmark(self, world):
        return [{"id": number, "seed": number % 20} for number in range(100)]

    def initial_state(self, world, instance):
        return instance

    def step("""
    driver = PLAIN_DRIVER.replace("    def step(", listed)
    project = write_project(tmp_path / "p", server.url, driver=driver, tasks=TASKS[:1], training={})
    handoff = json.loads((run(project, tmp_path / "run", ["discover"]) / "discover/handoff.json").read_text())
    assert sorted(case["instance"]["seed"] for pool in handoff["pools"]["sums"].values() for case in pool) == [
        *range(20)
    ]
