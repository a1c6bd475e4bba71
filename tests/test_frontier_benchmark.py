"""benchmarks/frontier on a small made-up task, with scripted answers to its batches and its authors' requests."""

import json
import random
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from benchmarks.frontier.__main__ import run
from benchmarks.frontier.batches import gather
from benchmarks.frontier.report import report
from benchmarks.frontier.tasks import PLAN, Plan, TaskPlan, facility, finer, formula
from trinity.adapters.playable import example_of


def answer_batch(file):
    """The actor doubles a number only if it is told to."""
    head, *requests = re.split(r"======== Request \d+", file.read_text())
    numbers = [int(re.search(r"item (\d+)", each)[1]) * (1 + ("Double" in head)) for each in requests]
    file.with_name("answers.json").write_text(json.dumps({n: str(each) for n, each in enumerate(numbers, 1)}))


def answer_author(file):
    request = json.loads(file.with_suffix(".json").read_text())
    reply = example_of(request["schema"], random.Random(0))
    if "looks" in request["schema"]["properties"]:
        is_again = "Double it." in json.dumps(request["messages"])
        reply = {"action": "stop"} if is_again else {"action": "submit", "system_prompt": "Double it."}
    Path(str(file).replace("request.md", "reply.txt")).write_text(json.dumps(reply))


def test_both_arms_are_scored_through_batches_that_hold_one_harness_and_no_author_reads_a_sealed_case(tmp_path):
    (data := tmp_path / "formula").mkdir()
    (data / "system.txt").write_text("Price it.")
    for name, numbers in (("train", range(100, 112)), ("test", range(900, 906))):
        rows = (json.dumps({"question": f"Price {name} item {n}", "answer": str(2 * n)}) for n in numbers)
        (data / f"{name}.jsonl").write_text("\n".join(rows))
    small = {"training_calls": 30, "tasks": {"formula": TaskPlan(description="", sealed_cases=6)}}
    plan, out = Plan.read(PLAN).model_copy(update=small), tmp_path / "out"
    with ThreadPoolExecutor() as threads:
        running = threads.submit(run, plan, ["formula"], tmp_path, out)
        while not running.done():
            for kind, file in re.findall(r"(?m)^(actor|author) +(\S+)", "\n".join(gather(out, 0, most_seconds=0.1))):
                (answer_batch if kind == "actor" else answer_author)(Path(file))
        running.result()
    assert "| pooled | 6 | 0% | 100% | 100% |" in report(plan, out)
    batches = [file.read_text() for file in out.glob("batches/*/requests.md")]
    assert all(text.count("System prompt") == 1 and "harness=" not in text for text in batches)
    read = [file.read_text() for file in out.glob("mailbox/*/*/*.md") if file.parent.name != "actor"]
    assert any("train item" in text for text in read) and not any("test item" in text for text in read)


@pytest.mark.parametrize(
    ("scorer", "answer", "reply", "score"),
    [
        (formula, "1250.0", "$1,250.005", 1),
        (formula, "0.2", "20.00%", 0),
        (finer, "Revenues", " revenues\n", 1),
        (facility, "low|neutral|a,b", "low | positive | b, c", 0.6),
        (facility, "low|neutral|a,b", "Low.", 0),
    ],
)
def test_replies_are_scored(scorer, answer, reply, score):
    assert scorer({"answer": answer}, reply) == pytest.approx(score)
