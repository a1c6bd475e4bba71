import ast
import re
from pathlib import Path

import pytest

from trinity.core.errors import Outage
from trinity.core.notices import (
    AGAIN,
    NEW_FOLDER,
    PROJECT,
    Command,
    Detail,
    Notice,
    OptionName,
    PageSection,
    PythonWording,
)
from trinity.flows.display import for_forms
from trinity.ledger.records import StoredWarning
from trinity.reports.page import PageWording

PACKAGE = Path(__file__).parents[2] / "trinity"
WORDINGS = [str, PythonWording().of, for_forms, PageWording().of]


@pytest.mark.parametrize(
    ("command", "in_terminal", "in_form"),
    [
        (Command("run", finish=True), "run --finish", "the `run` form (with `finish` on)"),
        (
            Command("train", PROJECT, source=Path("a b"), out=NEW_FOLDER),
            "train PROJECT --from 'a b' --out NEW",
            "the `train` form (`source`: a b, `out`: a new folder)",
        ),
        (Command("run", out=Path("NEW")), "run --out NEW", "the `run` form (`out`: NEW)"),
        (Command("init", "DIR"), "init DIR", None),
        (Command("discover split", PROJECT), "discover split PROJECT", None),
        (Command("evaluate", finish=True), "evaluate --finish", None),
    ],
)
def test_a_command_becomes_its_form_or_is_said_to_need_a_terminal(command, in_terminal, in_form):
    assert str(Notice("Use ", command)) == f"Use `trinity {in_terminal}`"
    assert for_forms("Use ", command) == "Use " + (in_form or f"`trinity {in_terminal}` (in a terminal)")


def test_each_front_end_words_the_advice_for_its_reader():
    detail = Detail("folder", " See x.json.", otherwise=" Ask for the run.")
    notice = Notice(
        "Stopped. ", AGAIN, " with another ", OptionName("out"), ".", detail, Detail("project", " Or edit.")
    )
    assert [word(notice) for word in WORDINGS] == [
        "Stopped. Run the same command with another --out. See x.json. Or edit.",
        "Stopped. Make the same call with another `out`. See x.json.",
        "Stopped. Launch the same form with another `out`. See x.json. Or edit.",
        "Stopped. Make the same call with another `out`. Ask for the run.",
    ]


def test_text_that_looks_like_advice_stays_text():
    said = "The model said: run the same command, or `trinity run --finish` with another --out. Set its usd_per_mtok."
    assert all(word(Outage(said).notice).startswith(f"{said}\nFix that, then ") for word in WORDINGS)


def test_a_stored_warning_keeps_its_advice_and_an_older_one_is_shown_as_it_is():
    command = Command("run", PROJECT, out="a", finish=True)
    notice = Notice(
        "Use ", command, Detail("folder", AGAIN, OptionName("out"), otherwise="no"), AGAIN, PageSection("tree")
    )
    stored = StoredWarning.of(notice).as_json()
    assert stored["text"] == str(notice) and StoredWarning.model_validate(stored).notice == notice
    old = StoredWarning(text="Training was ended by --finish.").notice
    assert {word(old) for word in WORDINGS} == {"Training was ended by --finish."}


def strings_in(file):
    """Its strings, but for docstrings."""
    nodes = [*ast.walk(ast.parse(file.read_text()))]
    docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
    constants = (node.value for node in nodes if isinstance(node, ast.Constant) and node not in docstrings)
    return [value for value in constants if isinstance(value, str)]


def test_no_message_that_a_form_may_show_has_its_advice_as_text():
    folders = ("stages", "runtime", "ledger", "adapters", "config", "core")
    files = [file for name in folders for file in (PACKAGE / name).rglob("*.py") if file.name != "notices.py"]
    advice = re.compile(r"same command|(`|: )trinity | --(out|from|finish)\b")
    assert len(files) > 50
    assert [(file.name, text) for file in files for text in strings_in(file) if advice.search(text)] == []
