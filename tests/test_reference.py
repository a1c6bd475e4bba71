"""The reference for settings and commands is complete, and is what the code says today."""

import pytest
import typer

from scripts import reference
from trinity.config import Section


class Spending(Section):
    budget: int = 5


def test_the_pages_are_up_to_date():
    stale = [page.name for page, text in reference.pages().items() if page.read_text() != text]
    assert not stale, "Run: python scripts/reference.py"


def test_a_setting_without_a_description_is_refused():
    with pytest.raises(reference.Undescribed, match=r"Spending\.budget"):
        list(reference.settings_of(Spending, "", set()))


@pytest.mark.parametrize(("about", "missing"), [(None, "trinity spend has"), ("Spend it.", "budget has")])
def test_a_command_or_flag_without_help_is_refused(monkeypatch, about, missing):
    def spend(budget: int = 5):
        pass

    monkeypatch.setattr(reference, "app", app := typer.Typer())
    app.callback()(lambda: None)
    app.command(help=about)(spend)
    with pytest.raises(reference.Undescribed, match=missing):
        list(reference.commands_page())
