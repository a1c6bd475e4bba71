"""How a form's fields become a launch. tests/flows/test_serve.py launches forms for real."""

import asyncio
from pathlib import Path
from unittest import mock

import pytest

from tests.support.projects import write_project
from trinity.core.errors import BadInput
from trinity.flows import forms
from trinity.harness.export import FILE_NAME as EXPORT_FILE
from trinity.ledger.chain import FILE_NAME as LEDGER

P, E, OUT = Path("p"), Path("e"), Path("out")


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    write_project(P, "http://127.0.0.1:1/v1")
    for file in map(Path, ("plan.toml", f"e/{EXPORT_FILE}", f"out/train/{LEDGER}", f"first/train/{LEDGER}")):
        file.parent.mkdir(parents=True, exist_ok=True)
        file.touch()


def launch_of(form, **fields):
    """The arguments that the form gives `Launch.of`, without those that are empty."""
    stand_ins = {"_final_state": lambda work: work, "FlowProgress": mock.Mock(), "lifeline": mock.Mock()}
    with mock.patch.multiple(forms, **stand_ins), mock.patch.object(forms.Launch, "of", side_effect=LookupError) as of:
        with pytest.raises(LookupError):
            asyncio.run(form.fn(**{"project": " p ", "out": "out"} | fields))
        return [*filter(None, of.call_args.args)], {name: each for name, each in of.call_args.kwargs.items() if each}


@pytest.mark.parametrize(
    ("form", "fields", "arguments", "options"),
    [
        (forms.run, {"finish": True}, [P, "run", OUT], {"finish": True}),
        (forms.run, {"goal": "cost", "margin": 0.05}, [P, "run", OUT], {"goal": "cost", "margin": 0.05}),
        (forms.discover, {}, [P, "discover", OUT], {}),
        (forms.explore, {"cohort": "unseen", "source": " "}, [P, "explore-unseen", OUT], {}),
        (forms.analyse, {"source": "first"}, [P, "analyse", OUT, Path("first")], {}),
        (forms.train, {"source": "first"}, [P, "train", OUT, Path("first")], {}),
        (forms.route, {"plan": "plan.toml"}, [P, "route", OUT], {"plan": Path("plan.toml")}),
        (forms.evaluate, {"export": "first"}, [P, "evaluate", OUT], {"export": Path("first")}),
        (forms.evaluate, {"export": "e", "fail_if_worse": True}, [P, "evaluate", OUT], {"export": E, "is_gate": True}),
        (forms.team, {"stage": "profile"}, [P, "profile", OUT], {}),
    ],
)
def test_a_form_launches_what_its_command_would(form, fields, arguments, options):
    assert launch_of(form, **fields) == (arguments, options)


def test_a_tilde_stands_for_the_home_folder(tmp_path):
    assert launch_of(forms.train, source="~/first")[0][-1] == tmp_path / "first"


@pytest.mark.parametrize(
    ("form", "field", "text", "said"),
    [
        (forms.evaluate, "export", " ", "left blank"),
        (forms.evaluate, "export", "a\0", "null character"),
        (forms.evaluate, "export", "p", "no export or trained run at p"),
        (forms.run, "project", "first", "no project at first"),
        (forms.next_round, "project", "typo", "no project at typo"),
        (forms.train, "source", "typo", "no run with the earlier stages at typo"),
        (forms.train, "out", "typo", "no run with the earlier stages at typo"),
        (forms.route, "plan", "typo", "no file at typo"),
        (forms.metrics, "run", "typo", "no run at typo"),
        (forms.compare, "today", "typo", "typo: the first version needs a project"),
        (forms.compare, "new", "typo", "'typo' is no project, export or model"),
        (forms.compare, "others", ["typo"], "'typo' is no project, export or model"),
    ],
)
def test_a_wrong_path_is_answered_with_its_field_and_the_folder_that_paths_start_from(form, field, text, said):
    fields = dict.fromkeys(("project", "today", "new"), "p") | {"out": "out", "rounds": "rounds", field: text}
    with mock.patch.object(forms, "_final_state", lambda work: work), pytest.raises(BadInput) as refusal:
        asyncio.run(form.fn(**{name: each for name, each in fields.items() if name in form.parameters.properties}))
    message = str(refusal.value)
    assert f"field `{field}`" in message and said in message and f"start from {Path.cwd()}," in message
    assert "trinity init" not in message
