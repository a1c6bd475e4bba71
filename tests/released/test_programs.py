"""A program that was written against a release keeps working in every later one."""

import pytest

import trinity
from tests.released.surface import surface
from tests.support.manual import ROOT
from trinity.testing import check_driver, check_project


def breaks(then, now):
    """Why a call that fitted the old parameters might not fit the new ones."""
    positional = [[each["name"] for each in side if "POSITIONAL" in each["kind"]] for side in (then, now)]
    old, new = ({each["name"]: each for each in side} for side in (then, now))
    found = ["the order has changed"] * (positional[1][: len(positional[0])] != positional[0])
    found += [f"{name} is gone" for name in old.keys() - new.keys()]
    needed = {name for name, each in old.items() if each["required"]}
    return found + [f"{name} is now required" for name, each in new.items() if each["required"] and name not in needed]


def test_every_function_class_command_flag_and_form_takes_what_it_took(released):
    now, changelog = surface(), (ROOT / "CHANGELOG.md").read_text()
    kept = {name: then for name, then in released.expected["surface"].items() if f"`{name}` is gone" not in changelog}
    found = {name: breaks(then, now[name]) for name, then in kept.items()}
    assert {name: reasons for name, reasons in found.items() if reasons} == {}


@pytest.mark.parametrize(
    ("now", "reason"), [("ba", "the order has changed"), ("a", "b is gone"), ("abc", "c is now required")]
)
def test_a_break_would_be_noticed(now, reason):
    then, now = ([{"name": name, "kind": "POSITIONAL_ONLY", "required": True} for name in side] for side in ("ab", now))
    assert reason in breaks(then, now)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_program_checks_its_driver_and_plays_an_export_with_a_function_as_model(released):
    check_project(released.folder / "project")
    check_driver(released.folder / "project/driver.py", options={"kind": "sum", "top": 50})

    def model(request):
        assert request["version"] == 1 and request["messages"][-1].keys() >= {"role", "text", "images"}
        return {"action": int(request["turn"]["notes"][0].split()[-1])}

    with trinity.load(released.folder / "export", model) as agent, agent.start("sums") as episode:
        assert episode.act(trinity.Observation(text="What is 1 + 2?"), {"type": "integer"}) == 3
        assert (episode.harness, episode.notes, agent.tasks[0]) == ("calculator", ["1 + 2 = 3"], "sums")
    with pytest.raises(trinity.TrinityError):
        episode.act("Again?")
