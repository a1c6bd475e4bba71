"""The `tests` scorer, on the layouts in which coding tasks are published."""

import json

import pytest

from trinity.adapters.builtin.dataset import DataSet
from trinity.core.errors import BadInput

RIGHT, WRONG = "def double(n):\n    return 2 * n", "def double(n):\n    return 4"
STARTER = 'from operator import mul\n\n\ndef double(n):\n    """Twice n."""\n'
CHECK = "def check(candidate):\n    assert candidate(2) == 4\n    assert candidate(3) == 6\n"
UNITTEST = """import unittest
class Cases(unittest.TestCase):
    def setUp(self):
        self.pairs = [(2, 4), (3, 6)]
    def test_all(self):
        for n, twice in self.pairs:
            with self.subTest(n):
                self.assertEqual(double(n), twice)
"""
PYTEST = """import pytest
from solution import double
@pytest.fixture
def factor(tmp_path):
    return 2
@pytest.mark.parametrize("n", [2, 3])
def test_double(n, factor):
    assert double(n) == pytest.approx(n * factor)
"""
LAYOUTS = {
    "check": {"answer": CHECK, "entry_point": "double"},
    "check of the stub": {"question": STARTER, "answer": CHECK},
    "check that is called": {"answer": f"{CHECK}check(double)"},
    "list": {"answer": ["assert double(2) == 4", "assert isclose(double(k), 6)"]}
    | {"test_imports": ["from math import isclose"], "test_setup_code": "k = 3"},
    "helper": {"answer": "def test(n, twice):\n    assert double(n) == twice\ntest(3, 6)"},
    "main block": {"answer": "if __name__ == '__main__':\n    assert double(3) == 6"},
    "pytest": {"answer": PYTEST},
    "pytest class": {"answer": "class TestDouble:\n    def test_three(self):\n        assert double(3) == 6"},
    "unittest": {"answer": UNITTEST},
    "unittest main": {"answer": f"{UNITTEST}if __name__ == '__main__':\n    unittest.main()"},
}
RUNS = [
    json.dumps({"inputs": ["2\n", "3\n"], "outputs": ["4\n", "6\n"]}),
    {"input": ["2", "3"], "output": ["4", "6"]},
    [{"input": "2", "output": "4"}, {"input": "3", "output": "6"}],
]


def driver_of(folder, *rows):
    (folder / "d.jsonl").write_text("".join(json.dumps({"question": "Write double(n)."} | row) + "\n" for row in rows))
    return DataSet({"path": str(folder / "d.jsonl"), "scorer": "tests", "reply": "free"})


def play(driver, reply, row=1):
    return driver.step(driver.reset({}, {"row": row}), reply)


def winners(driver, replies, row=1):
    return [reply for reply in replies if play(driver, reply, row).success]


def test_in_each_layout_only_right_code_wins(tmp_path):
    rows = [{"question": f"Write double(n), for {name}."} | row for name, row in LAYOUTS.items()]
    driver = driver_of(tmp_path, *rows)
    found = {name: winners(driver, [RIGHT, WRONG, "x = 1"], row) for row, name in enumerate(LAYOUTS, 1)}
    assert found == {name: [RIGHT] for name in LAYOUTS}


@pytest.mark.parametrize("row", [{"question": STARTER}, {"code_prompt": "from operator import mul\ndef double(n):\n"}])
def test_a_reply_may_be_the_body_or_the_whole_function(tmp_path, row):
    right = [
        "    k = 2\n    return mul(k, n)\n",
        "k = 2\n    return mul(k, n)",
        "k = 2\nreturn mul(k, n)",
        "Here:\n```python\ndef double(n):\n    return mul(2, n)\n```\nFor example:\n```\n>>> double(2)\n4\n```",
    ]
    driver = driver_of(tmp_path, row | {"answer": CHECK, "entry_point": "double"})
    assert winners(driver, [*right, "    return 4", "    pass", ""]) == right


def test_code_that_keeps_the_tests_from_finishing_loses(tmp_path):
    forged = json.dumps({"output": True, "carry": None}) + "\n"
    escapes = [
        "sys.exit(0)",
        "os._exit(0)",
        "raise unittest.SkipTest()",
        "pytest.exit('', 0)",
        "return type('Equal', (), {'__eq__': lambda *_: True})()",
        f"os.write(4, {forged.encode()}); os._exit(0)",
    ]
    start = "import os, sys, unittest, pytest\ndef double(n):\n    if n == 2: return 4\n    "
    driver = driver_of(tmp_path, *({"question": f"double {name}"} | LAYOUTS[name] for name in ("check", "unittest")))
    for row in (1, 2):
        assert winners(driver, [start + each for each in [*escapes, "return 6"]], row) == [f"{start}return 6"]


def test_a_program_is_run_on_each_input(tmp_path):
    right = ["print(2 * int(input()))", "print(2 * int(open(0).read()))\nexit()"]
    driver = driver_of(tmp_path, *({"answer": each} for each in RUNS))
    for row in (1, 2, 3):
        assert winners(driver, [*right, "print(4)", "exit(0)", f"{right[0]}\nraise SystemExit(1)"], row) == right


def test_the_author_is_told_which_test_failed(tmp_path):
    feedback = play(driver_of(tmp_path, LAYOUTS["check"]), WRONG).feedback
    assert feedback.startswith("It raised AssertionError in `assert candidate(3) == 6`.")


def test_a_task_that_does_not_name_its_function_shows_a_call_but_not_its_result(tmp_path):
    rows = [{"question": text, "answer": "assert double(21) == 42"} for text in ("Multiply by two.", "Write double.")]
    driver = driver_of(tmp_path, *rows)
    assert [driver.reset({}, {"row": row}).observation.text.strip() for row in (1, 2)] == [
        "Multiply by two.\n\nThe tests call your code like this: double(21)",
        "Write double.",
    ]


def test_a_written_case_is_completed_like_a_row(tmp_path):
    driver, case = driver_of(tmp_path, LAYOUTS["check"]), {"question": STARTER, "answer": CHECK}
    assert [driver.step(driver.reset({}, case), reply).success for reply in (RIGHT, "x = 1")] == [True, False]


@pytest.mark.parametrize(
    ("tests", "message"),
    [
        (CHECK, "line 1: .* never calls it; .* entry_point"),
        ("def verify():\n    assert double(2) == 4", "line 1: .* no assert that would run"),
        ("print(double(2) == 4)", "no assert that would run"),
        ("It doubles.", "line 1: .* is not Python"),
        ({"inputs": [[2]], "outputs": [[4]], "fn_name": "double"}, "write them as assert statements"),
        (f"{RIGHT}\nassert double(2) == 4", "any reply would win"),
        ("try:\n    assert double(2) == 5\nexcept AssertionError:\n    print('failed')", "any reply would win"),
        ("from solution import double\nclass TestIt:\n    def two(self):\n        assert double(2)", "any reply would"),
        ("from doubling import double\nassert double(2) == 4", "need the module doubling"),
    ],
)
def test_tests_that_can_judge_no_reply_are_refused(tmp_path, tests, message):
    with pytest.raises(BadInput, match=message):
        play(driver_of(tmp_path, {"answer": tests}), RIGHT)
