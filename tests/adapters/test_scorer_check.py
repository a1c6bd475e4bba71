"""`trinity check` proves that a wrong answer loses, and lets every sound scorer pass."""

import asyncio
import json

from tests.support.projects import write_project
from trinity.config.loading import load_project
from trinity.stages.pipeline.preflight import examine

AGENT = "def agent(case, llm):\n    open('ran', 'w')\n"
SIZES = {"practice": 2, "gate": 2, "test": 2}


def checked(folder, tasks, files):
    """The lines of the report on each task."""
    listed = [{"id": name, "split": SIZES} | task for name, task in tasks.items()]
    write_project(folder, "http://127.0.0.1:1/v1", tasks=listed)
    for name, text in files.items():
        (folder / name).write_text(text)
    reports = asyncio.run(examine(*load_project(folder, trains=False)))
    return {
        each.task: [line for line in each.lines() if not line.startswith("warn") or "wrong" in line or "loses" in line]
        for each in reports
    }


def cases(name, **fields):
    return "".join(json.dumps({"Question": f"f of {name} {n}?"} | fields) + "\n" for n in range(6))


def assert_outcomes(reports, expected):
    kinds = {name: [line.split()[0] for line in lines if line[0] != " "] for name, lines in reports.items()}
    assert kinds == {name: kind.split() for name, (*_, kind, _) in expected.items()}
    assert {name: reports[name] for name, (*_, said) in expected.items() if said not in str(reports[name])} == {}


def test_a_data_sets_scorer_is_tried_even_if_all_rows_share_one_answer(tmp_path):
    expected = {
        "exact": ({}, {"answer": "yes"}, "ok", "wins, and a wrong one loses"),
        "number": ({"scorer": "number", "tolerance": 5}, {"answer": 1}, "ok", "1 wins, and a wrong one loses"),
        "choice": ({"choices": "among"}, {"answer": "a", "among": ["a", "b"]}, "ok", "a wrong one loses"),
        "regex": ({"scorer": "regex"}, {"answer": "ye+s"}, "ok", "loses"),
        "any": ({"scorer": "regex"}, {"answer": ".*"}, "FAIL", "win too"),
        "code": ({"scorer": "tests"}, {"answer": "assert f()", "code": "f = lambda: 1"}, "ok", "a wrong one loses"),
        "judge": ({"scorer": "judge"}, {"answer": "yes"}, "ok", "it needs a model"),
        "lax": ({"scorer": "./s.py:lax"}, {"answer": "yes"}, "FAIL", "win too"),
        "within": ({"scorer": "./s.py:within"}, {"answer": "yes"}, "ok warn", '"" wins a case'),
        "absent": ({"scorer": "./s.py:absent"}, {"answer": "secret"}, "ok warn", "must be absent"),
    }
    source = "lax = lambda r, a: len(r) > 0\nwithin = lambda r, a: r in a\nabsent = lambda r, a: a not in r\n"
    tasks = {
        name: {"driver": "dataset", "options": {"path": f"{name}.jsonl"} | each[0]} for name, each in expected.items()
    }
    files = {f"{name}.jsonl": cases(name, **each[1]) for name, each in expected.items()}
    assert_outcomes(checked(tmp_path, tasks, files | {"s.py": source}), expected)


def test_an_agents_scorer_is_tried_without_the_agent_or_a_model(tmp_path, server):
    yes, asks = {"Answer": "yes"}, f"__import__('urllib.request').request.urlopen({server.url!r}, b'{{}}')"
    expected = {
        "default": (None, yes, "ok", '"yes" wins, and a wrong one loses'),
        "placeholder": ("True", {}, "FAIL", "win too"),
        "slip": ("output == case['answer'] or bool(case['answer'])", yes, "FAIL", "win too"),
        "within": ("str(output) in case['answer']", yes, "ok warn", '"" wins a case'),
        "shaped": ("output['n'] == case['expected']['n']", {"expected": {"n": 1}}, "ok", "a wrong one loses"),
        "keyed": ("output['n'] > 0", {}, "ok", "was not tried"),
        "effect": ("os.path.exists(case['expected'])", {"expected": "refund.txt"}, "ok", "loses"),
        "no_effect": ("not os.path.exists('deleted.txt')", yes, "ok warn", "side effects"),
        "leak": ("case['card'] not in output", {"card": "4111"}, "ok warn", "must be absent"),
        "polite": ("'stupid' not in output", yes, "ok warn", "must be absent"),
        "judged": (asks, yes, "ok", "it uses the network"),
        "worded": ("'pass' if output == case['answer'] else 'fail'", yes, "FAIL", "score must return a bool"),
        "silent": ("output == case['answer'] or None", yes, "FAIL", "it gave None"),
        "guarded": ("output and output == case['answer']", yes, "ok", "a wrong one loses"),
    }
    source = "".join(f"{name} = lambda case, output: {each[0]}\n" for name, each in expected.items())
    options = {name: {"cases": f"{name}.jsonl", "function": "./a.py:agent"} for name in expected}
    tasks = {
        name: {"driver": "agent", "options": options[name] | ({"score": f"./a.py:{name}"} if each[0] else {})}
        for name, each in expected.items()
    }
    files = {f"{name}.jsonl": cases(name, **each[1]) for name, each in expected.items()}
    assert_outcomes(checked(tmp_path, tasks, files | {"a.py": f"import os\n{AGENT}{source}"}), expected)
    assert not (tmp_path / "ran").exists() and server.requests == []
