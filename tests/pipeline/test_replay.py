"""The shipped run of a strong author. Its replies are model-written; see examples/strong-author."""

import asyncio
import shutil
from pathlib import Path

import jinja2
import pytest

from trinity.core.errors import TrinityError
from trinity.ledger.run import verified
from trinity.pipeline.replay import replay
from trinity.reports.metrics import measure
from trinity.runtime.progress import Progress

ARCHIVE = Path(__file__).parents[1] / "examples/strong-author/run.tar.xz"


@pytest.fixture
def reworded(monkeypatch):
    render = jinja2.Template.render
    monkeypatch.setattr(jinja2.Template, "render", lambda *given, **named: f"Please. {render(*given, **named)}")


def test_the_example_replays_for_real_although_every_prompt_is_reworded(tmp_path, reworded):
    shutil.unpack_archive(ARCHIVE, tmp_path, filter="data")
    asyncio.run(replay(verified(tmp_path), Progress(), by_address=True))
    assert {name: score.verdict for name, score in measure([tmp_path]).cohorts.items()} == {
        "train": "better",
        "unseen": "better",
    }


def test_a_strict_replay_refuses_a_reworded_prompt(reference, reworded):
    with pytest.raises(TrinityError, match="is for another request"):
        asyncio.run(replay(verified(reference.run), Progress()))


def test_a_replay_by_address_still_runs_the_modules(reference, monkeypatch):
    monkeypatch.setattr("trinity.harness.runner._as_text", lambda _: "")
    with pytest.raises(TrinityError, match="the replay differs"):
        asyncio.run(replay(verified(reference.run), Progress(), by_address=True))
