"""Tasks that become runnable through what the author writes."""

import asyncio
import gzip
import json
import re
import shutil
from types import SimpleNamespace

import pytest
from PIL import Image

from tests.support.projects import run
from tests.support.researcher import Researcher, document, search_project, web_page
from tests.support.server import ModelServer, last_text
from tests.support.site import Site
from trinity.cli.discovery import export_library, print_status
from trinity.config.loading import load_project
from trinity.core.progress import Progress
from trinity.ledger.records.discovery import ASPECTS, Handoff
from trinity.ledger.run import verified
from trinity.runtime.host import open_host
from trinity.stages.discover.documents import rows
from trinity.stages.pipeline.replay import replay
from trinity.stages.pipeline.run import take_handoff

SUMS = [{"size": size, "text": f"What is {top + n} + 1?"} for size, top in (("s", 100), ("b", 700)) for n in range(30)]
CONVERTER = """
def convert(key, row):
    if row["size"] == PART:
        return {"question": row["text"], "answer": FILES[1][key]}
"""
PICTURES = 'def convert(key, row):\n    return {"question": "Which side?", "answer": row[1], "images": [row[0]]}'
SCORER = "def score(reply, answer, row):\n    return answer in reply.lower()"
DRIVER = """
import dateutil

def reset(settings, seed):
    return {"text": f"Say {seed}.", "action_schema": {"type": "integer"}, "state": seed}

def step(settings, state, action):
    return {"text": "", "done": True, "success": action == state}

def routes(settings, seed):
    return {"solution": [seed], "wrong": [seed + 1]}
"""
CODE = {
    "small-sums": {"files": ["data/sums.jsonl", "data/answers.lst"], "converter": CONVERTER, "part": "s"},
    "big-sums": {"like": "small-sums", "part": "b", "scorer": "number", "reply": "json"},
    "huge-sums": {"driver": DRIVER.replace("dateutil", "no_such_package"), "steps": 1},
    "flat-maze": {"files": ["data/sides.tsv"], "converter": PICTURES, "scorer": "written", "scorer_source": SCORER},
    "deep-maze": {"driver": DRIVER, "steps": 1},
}


def first_a_mistake(step, prompt, answer):
    for draft in answer.get("drafts", ()):
        if draft["id"] == "deep-maze" and "its check failed" not in prompt:
            draft["driver"] = DRIVER.replace("action == state", "False")
    return answer


def write_data(folder):
    (folder / "pictures").mkdir(parents=True)
    (folder / "sums.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in SUMS))
    answers = [str(int(row["text"].split()[2]) + 1) for row in SUMS]
    (folder / "answers.lst").write_text("\n".join([*answers[:40], "unknown", *answers[41:]]))
    (folder / "sides.tsv").write_text("".join(f"{n}.png\t{('left', 'right')[n % 2]}\n" for n in range(30)))
    for n in range(30):
        Image.new("RGB", (4, 4), (n, 0, 0)).save(folder / f"pictures/{n}.png")


def handoff_of(out):
    return Handoff.model_validate_json((out / "discover/handoff.json").read_bytes())


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    folder = tmp_path_factory.mktemp("found")
    with ModelServer(Researcher(first_a_mistake, CODE)) as server:
        project = search_project(folder / "project", server.url, {"drivers": [], "accept_gaps": True, "rounds": 1})
        write_data(project / "documents/data")
        out = run(project, folder / "run", ["discover"])
    handoff = handoff_of(out)
    tasks, prompts = {task.id: task for task in handoff.library.tasks}, [*map(last_text, server.requests)]
    return SimpleNamespace(project=project, run=out, handoff=handoff, tasks=tasks, prompts=prompts)


def cases_of(found, task):
    return [*map(json.loads, (found.project / found.tasks[task].written.path).read_text().splitlines())]


def test_relatives_become_runnable_in_one_request_and_a_failed_check_is_repaired(found):
    assert {task.id for task in found.handoff.tasks} == {"small-sums", "big-sums", "flat-maze", "deep-maze"}
    _, repair = (prompt for prompt in found.prompts if "\nSpecify " in prompt)
    assert "deep-maze" in repair and "does not win" in repair and "small-sums" not in repair
    assert len(found.prompts) <= 11


def test_tasks_from_one_file_share_an_origin_though_no_model_says_so(found):
    small, big, maze = (found.tasks[task] for task in ("small-sums", "big-sums", "flat-maze"))
    assert small.group == big.group != maze.group and small.cohort == big.cohort == "train"


def test_a_missing_package_is_reported(found):
    assert found.tasks["huge-sums"].status == "needs-driver" and "no_such_package" in found.tasks["huge-sums"].problem


def test_answers_are_joined_rows_are_filtered_and_a_bad_row_costs_only_itself(found):
    assert all(case["answer"] == [str(int(case["question"].split()[2]) + 1)] for case in cases_of(found, "big-sums"))
    assert all(case["question"].startswith("What is 7") for case in cases_of(found, "big-sums"))
    assert found.tasks["big-sums"].written.left_out == 1


def test_no_row_that_a_model_saw_is_a_case(found):
    seen = {each for prompt in found.prompts for each in re.findall(r"What is \d+ \+ 1\?", prompt)}
    cases = {case["question"] for task in ("small-sums", "big-sums") for case in cases_of(found, task)}
    assert len(seen) == 7 and not seen & cases and len(cases) == len(SUMS) - 8


def test_images_are_stored_with_their_cases(found):
    assert len({case["images"][0] for case in cases_of(found, "flat-maze")}) == 24


def test_the_status_and_the_export_label_what_a_model_wrote(found, tmp_path, capsys):
    print_status(found.run)
    assert "model-written driver" in capsys.readouterr().out
    export_library(found.run, tmp_path)
    assert "model-written options, converter and scorer" in (tmp_path / "task-tree.md").read_text()
    assert "# With model-written options and converter." in (tmp_path / "tasks.toml").read_text()
    tasks = load_project(tmp_path / "tasks.toml")[0].tasks
    assert tasks == found.handoff.tasks
    assert all((tmp_path / task.options["path"]).is_file() for task in tasks if task.driver == "dataset")


def test_a_later_stage_gets_the_data_back_from_the_ledger(found):
    async def take():
        async with open_host(*load_project(found.project)) as host:
            await take_handoff(host, verified(found.run)["discover"])

    before = cases_of(found, "big-sums")
    shutil.rmtree(found.project / "discovered-data")
    asyncio.run(take())
    assert cases_of(found, "big-sums") == before


def test_it_replays_from_the_ledger_alone(found, tmp_path):
    shutil.move(found.project, tmp_path / "away")
    try:
        asyncio.run(replay(verified(found.run), Progress()))
    finally:
        shutil.move(tmp_path / "away", found.project)


def test_no_task_trains_on_a_row_that_another_task_is_tested_on(server, tmp_path):
    converter = 'def convert(key, row):\n    return {"question": PART + row["text"], "answer": row["size"] + PART}'
    both = {"files": ["data/sums.jsonl"], "converter": converter}
    server.policy = Researcher(code={"small-sums": both | {"part": "A: "}, "big-sums": both | {"part": "B: "}})
    project = search_project(tmp_path / "p", server.url, {"drivers": [], "accept_gaps": True, "rounds": 1})
    write_data(project / "documents/data")
    handoff = handoff_of(run(project, tmp_path / "run", ["discover"]))
    tested, trained = set(), set()
    for task in handoff.tasks:
        rows, pools = (project / task.options["path"]).read_text().splitlines(), handoff.pools[task.id]
        for asked, cases in ((tested, pools.test), (trained, pools.practice + pools.gate)):
            asked |= {json.loads(rows[case.instance["row"] - 1])["question"][3:] for case in cases}
    assert len(handoff.tasks) == 2 and tested and trained and not tested & trained


def test_data_and_images_that_a_page_links_to_are_fetched_and_no_other_address(server, tmp_path):
    converter = PICTURES.replace("[row[0]]", '["secret.png" if key == 9 else row[0]]')
    with Site() as site:
        write_data(tmp_path / "data")
        data = site.serve("/d/sides.tsv", (tmp_path / "data/sides.tsv").read_text(), "text/plain")
        for file in (tmp_path / "data/pictures").iterdir():
            site.serve(f"/d/{file.name}", file.read_bytes(), "image/png")
        site.serve("/d/secret.png", file.read_bytes(), "image/png")
        page = site.serve("/mazes", web_page("mazes") + '<a href="d/sides.tsv">data</a>', "text/html")
        site.search_with(lambda query: [page])
        server.policy = Researcher(code={"flat-maze": {"files": [data], "converter": converter}})
        table = {"url": site.url, "allow_private": [site.host], "drivers": [], "accept_gaps": True, "rounds": 1}
        out = run(search_project(tmp_path / "p", server.url, table), tmp_path / "run", ["discover"])
    [task] = handoff_of(out).library.runnable
    assert (task.written.cases, task.written.left_out, [*task.written.files]) == (23, 1, [data])


def test_a_task_that_only_a_data_file_names_is_found_and_an_invented_one_is_not(server, tmp_path):
    def twist(step, prompt, answer):
        if step == "tasks":
            names = [*re.findall(r'(?m)^- "data/(\w+)\.tsv"$', prompt), "invented"]
            return {"tasks": [{"name": name, "benchmark": "CardBench", "passage": 1} for name in names]}
        for draft in answer.get("drafts", ()):
            quote = re.search(r"(?m)^> (The inputs of .*?\.)", prompt)[1]
            draft |= {aspect: {"quote": quote, "claim": "So."} for aspect in ASPECTS}
        return answer

    server.policy = Researcher(twist, {"sides": {"files": ["data/sides.tsv"], "converter": PICTURES}})
    project = search_project(tmp_path / "p", server.url, {"drivers": [], "accept_gaps": True, "rounds": 1})
    write_data(project / "documents/data")
    library = handoff_of(run(project, tmp_path / "run", ["discover"])).library
    assert [(task.id, task.status) for task in library.tasks] == [("sides", "runnable")] and not library.rejected


def test_a_rejected_task_is_tried_again_only_when_new_evidence_comes(server, tmp_path):
    def twist(step, prompt, answer):
        for draft in answer.get("drafts", ()):
            if draft["id"] == "deep-maze" and "Now we know" not in prompt:
                draft["outcome"] = "too little evidence"
        return {"gaps": ["Keys."]} if step == "gaps" else answer

    server.policy = Researcher(twist)
    project = search_project(tmp_path / "p", server.url, {"drivers": [], "accept_gaps": True})
    (project / "documents/keys.md").write_text(document("keys") + "\nNow we know more of deepmaze.\n")
    library = handoff_of(run(project, tmp_path / "run", ["discover"])).library
    assert "deep-maze" in [task.id for task in library.tasks] and not library.rejected
    assert sum("\nSpecify " in last_text(body) for body in server.requests) == 2


MANY = [{"q": f"q{n}"} for n in range(25)]


@pytest.mark.parametrize(
    ("suffix", "text", "second"),
    [
        (".json", json.dumps({"canary": "x", "examples": MANY}, indent=1), [1, {"q": "q1"}]),
        (".json", json.dumps({f"id{n}": row for n, row in enumerate(MANY)}), ["id1", {"q": "q1"}]),
        (".json", json.dumps({"train": MANY, "test": MANY}), ["train/1", {"q": "q1"}]),
        (".json", "\n".join(map(json.dumps, MANY)), [1, {"q": "q1"}]),
        (".jsonl.gz", "\n".join(map(json.dumps, MANY)), [1, {"q": "q1"}]),
        (".tsv", 'a\t1\n"Say" it\t2\n', [1, ['"Say" it', "2"]]),
        (".csv", '\ufeffa,1\r\n"b,\nc",2\r\n', [1, ["b,\nc", "2"]]),
        (".xml", "<all><set><p>1</p><p>2</p></set></all>", [1, "<p>2</p>"]),
    ],
    ids=lambda value: str(value)[:12],
)
def test_a_file_is_cut_into_rows_whatever_its_layout(tmp_path, suffix, text, second):
    (file := tmp_path / "file").write_bytes(gzip.compress(text.encode()) if "gz" in suffix else text.encode())
    assert json.loads(rows.rows_as_text(file, suffix))[1] == second


def test_a_file_over_the_limit_gives_its_first_whole_rows(tmp_path, monkeypatch):
    monkeypatch.setattr(rows, "ROWS_BYTES", 1000)
    (file := tmp_path / "file").write_text(json.dumps([{"q": "x", "a": 12345}] * 99, indent=4)[:1000])
    assert {json.dumps(row) for _, row in json.loads(rows.rows_as_text(file, ".json"))} == {'{"q": "x", "a": 12345}'}
