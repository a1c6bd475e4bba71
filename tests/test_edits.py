"""After an edit of the project, the same command goes on and pays only for what is new."""

import pytest

from tests.support.projects import RESULTS, TASKS, Heard, rows, run, write_project
from tests.support.reader import Reader, draft, move, search_project
from trinity.core.errors import BadInput
from trinity.ledger.run import verified
from trinity.reports.metrics import measure


@pytest.fixture
def edited(server, tmp_path):
    """Runs a project to its seal. The result edits it, runs again, and gives the new calls by stage and task."""

    def write(**tables):
        server.policy = Reader(move(modules=[draft()]))
        tasks = [{"split": None} | task for task in tables.pop("tasks", TASKS[:1])]
        project = search_project(tmp_path / "p", server.url, tasks=tasks, **tables)
        file = project / "trinity.toml"
        file.write_text(file.read_text().replace('"split" = null, ', ""))
        return project

    def again(comment="", **tables):
        project, before = write(**tables), len(server.requests)
        with (project / "driver.py").open("a") as driver:
            driver.write(comment)
        run(project, out, progress=again.heard)
        paid = rows(out, "SELECT stage, task, count(*) FROM calls WHERE NOT reused GROUP BY ALL")
        return len(server.requests) - before, {(stage, task): count for stage, task, count in paid}

    out = run(write(), tmp_path / "run")
    again.out, again.heard, again.write = out, Heard(), write
    return again


def test_a_comment_in_a_driver_costs_no_call_and_the_old_run_stays_whole(edited):
    out, first = edited.out, measure([edited.out])
    results = [(out / name).read_bytes() for name in RESULTS]
    assert edited("# A comment.\n") == (0, {}) == edited("# Another.\n")
    assert (
        "driver code" in edited.heard.lines[0] and "discover, explore, analyse, train, route" in edited.heard.lines[0]
    )
    assert [(out / name).read_bytes() for name in RESULTS] == results
    assert all(stage.sealed for stage in verified(out / "earlier-1").values())
    now = measure([out])
    assert (now.overall, now.monetary_cost) == (first.overall, first.monetary_cost)
    assert any("paid for before the project was edited" in text for text in now.warnings)
    assert measure([out / "earlier-1"]).overall == first.overall


def test_more_test_cases_cost_only_those_and_are_a_second_look(edited):
    calls, paid = edited(evaluation={"instances": 14})
    assert calls == paid["route", "sums"] == 4
    assert any("looked at before" in text for text in measure([edited.out]).warnings)


def test_more_test_cases_and_a_comment_together_move_no_case_to_another_pool(edited):
    assert edited("# A comment.\n", evaluation={"instances": 14}) == (4, {("route", "sums"): 4})


def test_a_test_that_cannot_grow_says_so(server, tmp_path):
    task = {"id": "t", "driver": "dataset", "options": {"path": "d.csv"}}
    for instances in (4, 9):
        project = write_project(tmp_path / "p", server.url, tasks=[task], evaluation={"instances": instances})
        (project / "d.csv").write_text("question,answer\n" + "".join(f"Say {n}.,{n}\n" for n in range(16)))
        run(project, tmp_path / "run")
    assert any("has 4 test cases, and not 9" in text for text in measure([tmp_path / "run"]).warnings)


def test_a_new_task_does_not_pay_again_for_the_old_ones_exploration_or_test(edited):
    _, paid = edited(tasks=TASKS[:2])
    assert paid["explore", "riddles"] and ("explore", "sums") not in paid and ("route", "sums") not in paid


def test_more_trials_are_played_and_not_copied(edited):
    calls, _ = edited(tasks=[TASKS[0] | {"trials": 2}])
    assert calls == 2 * 12


def test_another_prompt_reuses_no_episode_and_a_single_stage_still_refuses(edited):
    with pytest.raises(BadInput, match="trinity run PROJECT --out"):
        run(edited.write(agent={"system_prompt": "Add."}), edited.out, ["discover", "explore"])
    edited(agent={"system_prompt": "Add."})
    assert rows(edited.out, "SELECT count(*) FROM calls WHERE reused AND role = 'actor'") == [(0,)]
