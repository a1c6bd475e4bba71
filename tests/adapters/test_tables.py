"""The one reader, through both of its ways in: a data set, and an agent's cases."""

import datetime
import json

import duckdb
import openpyxl
import pytest

from trinity.adapters.builtin import agent, dataset
from trinity.adapters.builtin.cases import read_cases
from trinity.adapters.builtin.shared_state import AT_IMPORT
from trinity.core.errors import BadInput

BODY = "Who refunds?,billing\nWho ships?,post\n"
PAIRS = [["Who refunds?", "billing"], ["Who ships?", "post"]]


@pytest.fixture
def saved(tmp_path):
    def save(text, name="d.csv"):
        (tmp_path / name).write_text(text if isinstance(text, str) else json.dumps(text))
        return tmp_path / name

    return save


def workbook(file, **sheets):
    book = openpyxl.Workbook(write_only=True)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(file)
    return file


def items(file, **options):
    driver = dataset.DataSet({"path": str(file)} | options)
    return [[*driver.full_instance({}, each).values()] for each in driver.load_benchmark({})]


@pytest.mark.parametrize("names", [("input", "expected"), ("Ask", "Gold")])
@pytest.mark.parametrize(
    "top", ["Support cases,\n,\n", "Support cases\n", "Cases\n\n", "Cases; May\n\n", "sep=,\n", "By me\nOn 1 May\n"]
)
def test_a_title_is_not_taken_for_the_header(saved, top, names):
    file = saved(f"{top}{','.join(names)}\n{BODY}")
    assert read_cases(file) == [dict(zip(names, pair, strict=True)) for pair in PAIRS]
    assert items(file, question=names[0], answer=names[1]) == PAIRS


@pytest.mark.parametrize(
    ("text", "first"),
    [
        ("ticket,kind\nIt is 5,answer\nIt is 6,answer\n", {"ticket": "It is 5", "kind": "answer"}),
        ("city\nParis; FR\nRome; IT\n", {"city": "Paris; FR"}),
        (",a,b\n0,x,y\n1,z,w\n", {"": "0", "a": "x", "b": "y"}),
        ("a,b\n\nx;y;z,1\n\np;q;r,2\n", {"a": "x;y;z", "b": "1"}),
        ("Made by,me\n\na,b,c\n1,2,3\n", {"a": "1", "b": "2", "c": "3"}),
    ],
)
def test_a_row_of_data_is_not_taken_for_the_header(saved, text, first):
    assert read_cases(saved(text))[0] == first


@pytest.mark.parametrize("header", ["Question,Expected Answer,Answer", "question,expected_answer,answer"])
def test_an_agent_finds_a_field_as_written_or_as_code_would_spell_it(saved, header):
    def own(case, llm):
        assert [*json.loads(json.dumps(case))] == header.split(",") and "expected_answer" in case
        assert case["question"] == case[header.split(",")[0]] and case.get("other") is None
        return case.get("expected_answer")

    driver = agent.OwnAgent(own, read_cases(saved(f"{header}\nWho?,me,me\n")), None, "")
    driver.play(session := driver.reset({}), AT_IMPORT)
    assert driver.step(session, None).success


@pytest.mark.parametrize(
    ("content", "name", "options"),
    [
        (PAIRS, "d.json", {}),
        ([["question", "answer"], *PAIRS], "d.json", {}),
        ("\n".join(map(json.dumps, PAIRS)), "d.jsonl", {}),
        ({"train": PAIRS, "test": [["No?", "no"]]}, "d.json", {"records": "train"}),
        ([pair[::-1] for pair in PAIRS], "d.json", {"columns": ["answer", "question"]}),
        (f"```csv\nquestion,answer\n{BODY}```\n", "d.csv", {}),
        (f"```json\n{json.dumps(PAIRS)}\n```", "d.json", {}),
    ],
)
def test_rows_may_be_pairs_or_stand_in_a_code_fence(saved, content, name, options):
    assert items(file := saved(content, name), **options) == PAIRS
    assert [[case["question"], case["answer"]] for case in read_cases(file, **options)] == PAIRS


def test_parquet_times_are_text_and_decimals_are_numbers(tmp_path):
    columns = """'Due?' AS question, 12.50 AS answer, TIMESTAMP '2024-03-14 09:30' AS made, DATE '2024-03-14' AS day,
        TIMESTAMPTZ '2024-03-14 09:30:00+02' AS zoned, {'on': DATE '2024-01-02'} AS inside, 'nan'::DOUBLE AS gap,
        0.12345678901234567890123 AS fine"""
    duckdb.sql(f"SELECT {columns}").write_parquet(str(file := tmp_path / "d.parquet"))
    assert read_cases(file) == [
        {"question": "Due?", "answer": 12.5, "made": "2024-03-14 09:30:00", "day": "2024-03-14"}
        | {"zoned": "2024-03-14 07:30:00+00:00", "inside": {"on": "2024-01-02"}, "gap": None}
        | {"fine": "0.12345678901234567890123"}
    ]
    assert items(file, question="{made} {inside}") == [['2024-03-14 09:30:00 {"on":"2024-01-02"}', "12.50"]]
    with pytest.raises(BadInput, match="row 1: has no gap"):
        items(file, answer="gap")
    duckdb.sql("SELECT 'a'::BLOB AS scan").write_parquet(str(file))
    with pytest.raises(BadInput, match="row 1: scan holds bytes"):
        read_cases(file)


def test_a_workbook_is_read_from_the_sheet_that_holds_the_table(tmp_path):
    rows = [["Sums"], [], ["Question", "Answer", "Day"], ["One?", 1, datetime.date(2024, 3, 14)], [], ["?", 0.1 + 0.2]]
    file = workbook(tmp_path / "d.xlsx", Notes=[["Read me"]], Sums=[[None, *row] for row in rows], Empty=[])
    assert json.dumps(read_cases(file)) == json.dumps(
        [{"Question": "One?", "Answer": "1", "Day": "2024-03-14"}, {"Question": "?", "Answer": "0.3", "Day": ""}]
    )
    assert items(file, scorer="number") == [["One?", "1"], ["?", "0.3"]]
    workbook(file, May=rows, June=[["question", "answer"], *PAIRS])
    assert items(file, records="June") == PAIRS
    with pytest.raises(BadInput, match="records to one of May, June"):
        read_cases(file)


def test_a_merged_cell_belongs_to_each_of_its_rows(tmp_path):
    book = openpyxl.load_workbook(file := workbook(tmp_path / "d.xlsx", A=[["question", "answer"], PAIRS[0], ["Pay?"]]))
    book.active.merge_cells("B2:B3")
    book.save(file)
    assert items(file) == [PAIRS[0], ["Pay?", "billing"]]


@pytest.mark.parametrize("read", [items, read_cases])
@pytest.mark.parametrize(
    ("content", "name", "message"),
    [
        ("question,answer,fee\n,,$\nA?,a,1\nB?,b,2\nC?,c,3\n", "d.csv", "line 2: looks like a row of units"),
        ("id,question,answer\n1,A?,1\nTotal,,1\n", "d.csv", "line 3: looks like a spreadsheet's summary"),
        ("question,answer\nWho, me?,you\nWho, us?,them\n", "d.csv", "line 2: has more cells"),
        ([[1, 2, 3]], "d.json", "item 1: is a list of 3 values. Name them in options.columns"),
        ([*PAIRS, ["alone"]], "d.json", "item 3: must be a JSON object, or a list of 2"),
        ('[\n{"question": "A?"},\n]', "d.json", r"line 3 column 1 \(char \d+\)\)\.$"),
        ('{"question": NaN}', "d.jsonl", "line 1: .* Write null"),
        ("question,answer", "d.xlsx", "cannot be read as a workbook"),
    ],
)
def test_a_file_that_cannot_be_read_is_refused_for_the_right_reason(saved, read, content, name, message):
    with pytest.raises(BadInput, match=message):
        read(saved(content, name))
