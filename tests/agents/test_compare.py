"""`trinity.compare`, `trinity compare`, and `evaluate` as a gate."""

import json
import re
from functools import partial
from types import SimpleNamespace

import pytest

import trinity
from tests.support.browser import PHONE, browser_page
from tests.support.commands import trinity as command
from tests.support.plain_agents import CAREFUL, careful_model, chat, plain, questions
from tests.support.projects import TASKS, rows, write_project
from trinity.core.errors import BadInput, LimitReached, Outage, TrinityError
from trinity.flows.launch import Launch
from trinity.reports.markdown import documents_of
from trinity.reports.metrics import measure
from trinity.reports.page import page_of
from trinity.reports.spreadsheet import as_csv

AGENT = """
import json
from urllib.request import Request, urlopen

def agent(case, llm):
    messages = [{"role": "system", "content": open("prompt.txt").read()}, {"role": "user", "content": case["q"]}]
    body = json.dumps({"model": llm.model, "messages": messages}).encode()
    with urlopen(Request(llm.base_url + "/chat/completions", body, {"x-api-key": llm.api_key})) as reply:
        return json.load(reply)["choices"][0]["message"]["content"]
"""


def careful(case, llm):
    return chat(llm, CAREFUL, case["q"])


def careless_at_odd(case, llm):
    return (plain if int(case["q"].split()[-1]) % 2 else careful)(case, llm)


def priced(shop, name, usd):
    return shop.table() | {"model": name, "usd_per_mtok": {"input": usd, "output": usd}}


@pytest.fixture
def compare(shop, tmp_path, monkeypatch):
    """Compares versions with a careful agent."""
    monkeypatch.chdir(tmp_path)
    shop.policy = careful_model

    def call(versions, cases=None, **options):
        today = {"today": {"agent": careful, "model": priced(shop, "big", 5)}}
        return trinity.compare(today | versions, cases or questions(12), **options)

    return call


def test_a_prompt_that_is_50_points_worse_reads_so_and_pays_only_for_what_it_changed(compare, shop):
    found = compare({"edit": {"agent": careless_at_odd}}, questions(30))
    edit = found["edit"]
    assert (edit.gain, edit.verdict, edit.instances, edit.cost_ratio) == (-0.5, "worse", 30, 1)
    assert edit.interval[0] < -0.5 < edit.interval[1] < -0.25 and (found["today"].score, edit.score) == (1, 0.5)
    assert len(shop.requests) == 45 == measure([found.run]).model_usage.calls and edit.seconds > 0
    assert "`edit` is worse than `today`: -50 points" in repr(found)


def test_models_and_exports_are_versions_and_more_of_them_widen_the_interval(compare, shop, exporting):
    small = {"agent": plain, "model": priced(shop, "small", 1)}
    alone = compare({"small": small}, out="alone")["small"]
    assert compare({"small": small | {"agent": careful}}, out="cost", margin=0.25)["small"].verdict == "cheaper"
    found = compare({"small": small, "<b>=trained": small | {"export": exporting(system_prompt=CAREFUL)}})
    assert [(each.score, round(each.cost_ratio, 6)) for each in found.values()] == [(1, 1), (0, 0.2), (1, 0.2)]
    assert found["small"].p_value == 2 * alone.p_value and found["small"].interval[1] > alone.interval[1]
    assert ",'small," not in (table := as_csv(measure([found.run]))) and "small,total,,verdict,worse" in table
    assert "` <b>=trained `" in documents_of(found.run)["scores"]

    (file := found.run / "report.html").write_text(page_of([found.run]))
    with browser_page(viewport=PHONE) as page:
        page.on("pageerror", pytest.fail)
        page.goto(file.as_uri())
        assert page.locator("h1").inner_text() == "A new version is worse"
        assert page.locator("#run1-versions tbody th").all_inner_texts() == ["today", "small", "<b>=trained"]
        page.get_by_text("See the cases").click()
        page.wait_for_selector("output:text('1 of 12')")
        assert page.locator(".sides h3").all_inner_texts() == ["today won", "small lost"]
        assert page.locator(".groups button").all_inner_texts() == ["a new wrong answer\n12"]
        assert page.evaluate("document.documentElement.scrollWidth") == PHONE["width"]


@pytest.mark.parametrize(
    ("more", "group"),
    [(lambda n: {"id": n}, None), (lambda n: {"unread": f"note {n}"}, None), (lambda n: {"q": f"question {n}"}, "who")],
    ids=["repeats", "the same requests", "groups"],
)
def test_cases_that_are_not_independent_count_once(compare, more, group):
    cases = [case | {"who": case["q"]} | more(n) for n, case in enumerate(questions(4) * 4)]
    edit = compare({"edit": {"agent": plain}}, cases, group=group)["edit"]
    assert (edit.instances, edit.gain, edit.verdict) == (4, -1, "unclear")


@pytest.mark.parametrize("agent", [lambda case, llm: chat(llm, "Answer.", "?"), lambda case, llm: 1 / 0])
def test_an_edit_that_loses_the_question_or_always_crashes_is_worse(compare, agent):
    edit = compare({"edit": {"agent": agent}}, questions(18))["edit"]
    assert (edit.instances, edit.verdict) == (18, "worse")


def test_it_resumes_at_its_cap_and_notices_an_edit_outside_the_function(compare, shop, tmp_path):
    (prompt := tmp_path / "prompt.txt").write_text("Answer.")
    again = partial(compare, {"edit": {"agent": lambda case, llm: chat(llm, prompt.read_text(), case["q"])}})
    with pytest.raises(LimitReached):
        again(max_calls=7)
    assert len(shop.requests) == 7 and "The run stopped at its cap" in page_of([tmp_path / "compare"])
    assert [again()["edit"].gain, again()["edit"].gain, len(shop.requests)] == [-1, -1, 24]
    prompt.write_text("Answer carefully.")
    assert (again()["edit"].gain, len(shop.requests)) == (0, 36)


def test_functions_as_models_share_no_reply_and_all_versions_have_one_judge(tmp_path):
    def saying(text):
        return lambda request: text

    def judged(case, llm):
        return f"{plain(case, llm)} {plain(case, llm.environment)}"

    versions = {"a": {"agent": judged, "model": saying("yes")}, "b": {"model": saying("no")}}
    found = trinity.compare(versions, questions(3), score=lambda case, said: said == "no yes", out=tmp_path)
    assert (found["b"].gain, found["b"].cost_ratio) == (1, None)


def test_an_edit_of_the_models_name_is_not_taken_for_no_change(compare, shop):
    def renamed(case, llm):
        return chat(llm, CAREFUL, case["q"], model="small")

    with pytest.raises(BadInput, match="asks for small, but that version's model is big"):
        compare({"edit": {"agent": renamed}}, questions(2))
    assert compare({"edit": {"agent": renamed, "model": priced(shop, "small", 1)}}, questions(2))["edit"].cost_ratio < 1


def test_a_scorer_that_fails_on_the_losses_gives_no_verdict(compare):
    with pytest.raises(Outage, match="edit has no verdict, since 6 of 12 cases could not be scored"):
        compare({"edit": {"agent": careless_at_odd}}, score=lambda case, said: {"yes": 1}[said])


def test_a_comparison_in_which_nothing_scores_blames_the_scorer_and_passes_no_gate(compare, tmp_path):
    with pytest.raises(TrinityError, match="The scorer is the likely cause"):
        compare({"edit": {"agent": plain}}, questions(3), score=lambda case, said: said == "never")
    with pytest.raises(TrinityError, match="The scorer is the likely cause") as raised:
        Launch.require_passed(SimpleNamespace(out=(out := tmp_path / "compare"), is_gate=True))
    assert raised.value.exit_status == 1 and "The scorer passes no answer" in page_of([out])


@pytest.mark.parametrize(
    ("versions", "said"),
    [
        ({}, "from 2 to 20 versions"),
        ({"b": plain}, "a dict of dicts"),
        ({"b": {"prompt": "Hi"}}, "has 'prompt'"),
        ({"b": {"agent": "plain"}}, "The agent of b must be a function"),
        ({"b": {"export": "nowhere"}}, "is not an export"),
        ({"b": {"export": 3}}, "must be a folder"),
        ({"": {}}, "name must be a line"),
    ],
)
def test_bad_versions_are_refused_before_any_call(compare, shop, versions, said):
    with pytest.raises(BadInput, match=said):
        compare(versions)
    assert not shop.requests


def own_project(folder, shop, prompt):
    task = {"id": "support", "driver": "agent", "options": {"cases": "cases.jsonl", "function": "./driver.py:agent"}}
    write_project(folder, shop.url, driver=AGENT, tasks=[task], models={"m": shop.table()}, limits={"concurrency": 1})
    (folder / "cases.jsonl").write_text("\n".join(map(json.dumps, questions(15))))
    (folder / "prompt.txt").write_text(prompt)
    return folder


def test_the_command_is_a_gate_between_two_checkouts(shop, tmp_path):
    shop.policy = careful_model
    own_project(tmp_path / "main", shop, CAREFUL), own_project(tmp_path / "edit", shop, "Answer.")
    done = command("compare", "today=main", "edit", cwd=tmp_path)
    assert done.returncode == 4 and re.search(r"edit +m +15 +0% +-100 \(", done.stdout), done.stderr
    (tmp_path / "edit/prompt.txt").write_text(CAREFUL)
    assert (command("compare", "today=main", "edit", cwd=tmp_path).returncode, len(shop.requests)) == (0, 30)


def test_an_evaluation_takes_all_the_cases_and_fails_only_if_asked(shop, exporting, tmp_path):
    shop.policy = careful_model
    project, export = own_project(tmp_path / "p", shop, CAREFUL), exporting(system_prompt="Answer.")
    evaluate = partial(command, "evaluate", export, project, "--out", tmp_path / "out")
    assert [evaluate().returncode, evaluate("--fail-if-worse").returncode] == [0, 4]
    assert measure([tmp_path / "out"]).overall.instances == 15


def test_a_drivers_project_is_compared_by_task_and_replays(reference, server, tmp_path):
    project = write_project(tmp_path / "p", server.url, tasks=TASKS[:2], seed=1, limits={"concurrency": 1})
    done = command("compare", f"today={project}", f"trained={reference.run}", "--out", out := tmp_path / "out")
    assert done.returncode == 0 and re.search(r"sums +trained +12 +100% .* better", done.stdout), done.stderr
    trained_on = rows(reference.run, "SELECT case_id FROM episodes WHERE pool <> 'test'")
    assert not {*rows(out, "SELECT case_id FROM episodes")} & {*trained_on}
    assert "trained, sums" in page_of([out]) and command("verify", out, "--replay").returncode == 0


@pytest.mark.parametrize(
    ("texts", "said"),
    [
        (["openai:m", "p"], "the first version needs a project"),
        (["p", "p"], "Two versions are called p"),
        (["p", "mian"], "'mian' is no project, export or model"),
        (["p", "x="], "'' is no project"),
        (["p", "p/driver.py"], "driver.py"),
        (["p", "other"], "the task riddles is not as in the first version"),
    ],
)
def test_bad_arguments_are_refused(tmp_path, monkeypatch, texts, said):
    monkeypatch.chdir(tmp_path)
    write_project(tmp_path / "p", "http://127.0.0.1:1", tasks=TASKS[:1])
    write_project(tmp_path / "other", "http://127.0.0.1:1", tasks=TASKS[:2])
    with pytest.raises(BadInput, match=said):
        Launch.comparing(texts, tmp_path / "out")
