import base64
import io
import json

import duckdb
import pytest
from PIL import Image

from tests.support.projects import rows, run, write_project
from trinity.adapters.builtin.dataset import DataSet
from trinity.core.errors import BadInput

CLEAN = 'question,answer\n"What is 1, plus 1?",2\nHalf of three?,1.5\nCaf\xe9s in town?,1200\n'
RECORDS = [("What is 1, plus 1?", 2), ("Half of three?", 1.5), ("Caf\xe9s in town?", 1200)]
SEMICOLONS = "question;answer\nWhat is 1, plus 1?;2\nHalf of three?;1.5\nCaf\xe9s in town?;1200\n"


def load(tmp_path, data, name="d.csv", **options):
    (tmp_path / name).write_bytes(data.encode() if isinstance(data, str) else data)
    return DataSet({"path": str(tmp_path / name), "scorer": "number"} | options)


def play(driver, action, row=1):
    return driver.step(driver.reset({}, {"row": row}), action)


@pytest.mark.parametrize(
    ("data", "more"),
    [
        ("\ufeff" + CLEAN.replace("\n", "\r\n"), {}),
        (SEMICOLONS, {}),
        (SEMICOLONS.replace(";", "\t").encode("utf-16"), {"name": "d.TSV"}),
        (SEMICOLONS.replace("1.5", "1,50").replace("1200", "1.200"), {"decimal": ","}),
        (CLEAN.replace("question,answer", " Question , ANSWER"), {}),
        (CLEAN.replace("\n", "\n,\n\n"), {}),
        ("Questions, by the support team\n\n" + CLEAN, {}),
        ("sep=;\n" + SEMICOLONS.replace("\n", ";;\n"), {}),
        (CLEAN.replace("\xe9", "e\u0301"), {}),
        (
            "\ufeff" + "".join(json.dumps({"Question": q, "answer": a}) + "\r\n\r\n" for q, a in RECORDS),
            {"name": "d.jsonl"},
        ),
        (json.dumps([{"question": q, "answer": str(a)} for q, a in RECORDS], indent=1), {"name": "d.json"}),
    ],
    ids=["bom crlf", "semicolons", "utf-16", "commas", "case", "blank rows", "title", "excel", "nfd", "jsonl", "list"],
)
def test_a_file_as_people_save_it_is_the_clean_file(tmp_path, data, more):
    assert load(tmp_path, data, **more).fingerprint() == load(tmp_path, CLEAN).fingerprint()


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (SEMICOLONS.replace("1.5", "1,5"), "line 3: the answer '1,5' can be read in two ways; set options.decimal"),
        (CLEAN.replace("1200", "1.200"), "line 4: the answer '1.200' can be read in two ways"),
        (CLEAN.replace("1200", "$12"), "line 4.*not a plain number"),
        (CLEAN.replace('"', ""), "line 2: has more cells than the header"),
        (CLEAN.replace('?"', "?"), "line 2: its quotes do not match"),
        (CLEAN.replace("answer", "answer,Answer"), "two columns called 'answer'"),
        (CLEAN.replace("question", "prompt"), "names the columns question, answer; the first is 'prompt,answer'"),
        (CLEAN + "Half of three?,2\n", "line 5: asks the same as .*line 3, with another answer"),
        (CLEAN + "Total,1213\n", "line 5: looks like a spreadsheet's summary"),
        (CLEAN + "And this?,\n", "line 5: has no answer"),
        (CLEAN.encode("cp1252"), "line 4 is not UTF-8"),
        ("question,answer\n", "has no rows"),
    ],
    ids=lambda value: str(value)[-20:],
)
def test_an_ambiguous_file_is_refused_by_line(tmp_path, data, message):
    with pytest.raises(BadInput, match=message):
        load(tmp_path, data)


def test_images_come_from_parquet_files_and_data_urls_alike(tmp_path):
    Image.new("RGB", (4, 4), "red").save(tmp_path / "red.gif")
    data = (tmp_path / "red.gif").read_bytes()
    table = "SELECT 'Colour?' AS question, 'red' AS answer, {'bytes': ?::BLOB, 'path': 'x'} AS image"
    duckdb.sql(table, params=[data]).write_parquet(str(tmp_path / "made.parquet"))
    files = {
        "d[1].parquet": (tmp_path / "made.parquet").read_bytes(),
        "a.csv": "question,answer,image\nColour?,red,red.gif",
        "b.csv": f'question,answer,image\nColour?,red,"data:image/gif;base64,{base64.b64encode(data).decode()}"',
    }
    for name, content in files.items():
        [shown] = load(tmp_path, content, name, scorer="exact", images="image").reset({}).observation.images
        assert Image.open(io.BytesIO(shown), formats=["PNG"]).getpixel((0, 0)) == (255, 0, 0)
    with pytest.raises(BadInput, match=r"line 2: the image blue\.gif cannot be read"):
        load(tmp_path, files["a.csv"].replace("red.gif", "blue.gif"), scorer="exact", images="image")


@pytest.mark.parametrize(
    ("options", "answer", "right", "wrong"),
    [
        ({"scorer": "exact"}, ["Paris", "City of Light"], " city of  light.", "Paris, Texas"),
        ({"scorer": "contains"}, "12", "It is 12.", "It is 112, -12 or 12.5"),
        ({"scorer": "regex"}, "colou?r", "color", "colors"),
        ({"scorer": "number", "tolerance": 0.1}, 0.3, 0.4, 0.41),
        ({"scorer": "exact", "choices": "among"}, "b", "B", "A"),
        ({"scorer": "./score.py:score"}, "abc", "cba", "abc"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_each_scorer_tells_right_from_wrong(tmp_path, monkeypatch, options, answer, right, wrong):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "score.py").write_text("def score(reply, answer):\n    return reply == answer[::-1]")
    driver = load(tmp_path, json.dumps({"question": "?", "answer": answer, "among": "A | B"}), "d.jsonl", **options)
    assert (play(driver, right).success, play(driver, wrong).success) == (True, False)


def project_with(tmp_path, server, labels, options=(), **task):
    tasks = [{"id": "t", "driver": "dataset", "options": {"path": "d.csv"} | dict(options)} | task]
    project = write_project(tmp_path / "p", server.url, tasks=tasks)
    (project / "d.csv").write_text("question,answer,Part\n" + "".join(f"Q{n}?,a,{label}\n" for n, label in labels))
    return project


def test_a_data_set_too_small_for_disjoint_pools_says_so_before_any_spend(tmp_path, server):
    with pytest.raises(BadInput, match=r"too few distinct cases for disjoint pools \(0 practice, 0 gate, 1 test\)"):
        run(project_with(tmp_path, server, [(1, "x")] * 9), tmp_path / "run")
    assert server.requests == []


def test_its_own_split_is_kept_and_a_question_on_both_sides_stands_in_one_pool(tmp_path, server):
    labels = [(n, "Train") for n in range(15)] + [(n, "TEST") for n in range(14, 20)]
    out = run(project_with(tmp_path, server, labels, split="part"), tmp_path / "run", ["discover"])
    pools = json.loads((out / "discover/handoff.json").read_text())["pools"]["t"]
    parts = {pool: {case["instance"]["part"] for case in cases} for pool, cases in pools.items()}
    assert parts == {"practice": {"Train"}, "gate": {"Train"}, "test": {"TEST"}}
    assert len({case["id"] for cases in pools.values() for case in cases}) == sum(map(len, pools.values())) == 20
    with pytest.raises(BadInput, match="must have 'part' set to one of"):
        run(project_with(tmp_path, server, [*labels, (21, "tset")], split="part"), tmp_path / "other")


def test_edited_cases_are_not_reported_as_driver_code(tmp_path, server):
    labels = [*enumerate(["train"] * 5 + ["test"])]
    out = run(project_with(tmp_path, server, labels, split="part"), tmp_path / "run", ["discover"])
    with pytest.raises(BadInput, match=r"tasks\.t\.hash of its cases and scorer was"):
        run(project_with(tmp_path, server, [*labels, (9, "train")], split="part"), out, ["explore"])


def test_a_judge_decides_in_the_role_environment(tmp_path, server):
    server.policy = lambda body: json.dumps({"answer": "Q1?" in str(body) if "be judged" in str(body) else "hm"})
    project = project_with(tmp_path, server, enumerate(["train"] * 5 + ["test"]), {"scorer": "judge"}, split="part")
    out = run(project, tmp_path / "run", ["discover", "explore"])
    assert rows(out, "SELECT role, count(*) FROM calls GROUP BY 1 ORDER BY 1") == [("actor", 2), ("environment", 2)]
    assert all(
        (outcome == "won") == ("Q1?" in steps)
        for outcome, steps in rows(out, "SELECT outcome, trajectory FROM episodes")
    )
