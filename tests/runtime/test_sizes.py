"""Long episodes, large images and many drivers."""

import base64
from itertools import pairwise
from pathlib import Path

import pytest

from tests.support.projects import rows, run, write_project
from trinity.cli.doctor import check_drivers
from trinity.ledger.run import Tampered, verified
from trinity.stages.pipeline import preflight as check

PAGES = """
import io, os, random
from PIL import Image
from trinity import Driver, Observation, Receipt, Session

def page(world, seed, step):
    file = io.BytesIO()
    Image.frombytes("RGB", (200, 200), random.Random(f"{seed} {step}").randbytes(120_000)).save(file, "PNG")
    text = f"Page {step} of {seed}. " + "word " * world.get("words", 0)
    return Observation(text=text, images=[file.getvalue()] * world.get("images", 0))

def command_of(pid):
    try:
        return open(f"/proc/{pid}/cmdline", "rb").read()
    except OSError:
        return b""

class Pages(Driver):
    def reset(self, world, instance=None):
        seed = instance["seed"]
        return Session(observation=page(world, seed, 0), action_schema={"enum": ["next"]}, state=[seed, 0])

    def step(self, session, action):
        session.state[1] += 1
        siblings = open(f"/proc/{os.getppid()}/task/{os.getppid()}/children").read().split()
        workers = sum(b"adapters.worker" in command_of(each) for each in siblings)
        seen, done = page(self.options, *session.state), session.state[1] == self.options["steps"]
        return Receipt(observation=seen, done=done, score=workers)

def create_driver(options):
    return Pages(options)
"""


def explore(server, tmp_path, options, **tables):
    tasks = [{"id": "pages", "options": options, "action_budget": 40}]
    own = {"tasks": tasks, "exploration": {"episodes": 1}, "evaluation": {"instances": 1}} | tables
    return run(
        write_project(tmp_path / "p", server.url, driver=PAGES, **own), tmp_path / "run", ["discover", "explore"]
    )


def test_a_context_limit_keeps_the_first_and_latest_pages_and_seldom_breaks_the_cache(server, tmp_path):
    explore(server, tmp_path, {"steps": 40, "words": 200}, agent={"context_chars": 12_000})
    sent = [[each["content"] for each in body["messages"][1:]] for body in server.requests]
    assert max(sum(map(len, texts)) for texts in sent) <= 12_000
    assert all("Page 0" in texts[0] and f"Page {step} " in texts[-1] for step, texts in enumerate(sent))
    assert 0 < sum(later[: len(texts)] != texts for texts, later in pairwise(sent)) <= 6


def test_a_large_image_is_one_file_which_verification_covers(server, tmp_path):
    out = explore(server, tmp_path, {"steps": 2, "images": 1})
    files = sorted((out / "explore/images").iterdir())
    urls = [part["image_url"]["url"] for each in server.requests[-1]["messages"][1::2] for part in each["content"][:1]]
    assert len(files) == 3 and {base64.b64decode(url.partition(",")[2]) for url in urls} < {
        *map(Path.read_bytes, files)
    }
    assert rows(out, "SELECT count(*) FROM artifacts WHERE octet_length(data) > 100000") == [(0,)]
    verified(out)
    for damage in (lambda file: file.write_bytes(b"other"), Path.unlink):
        damage(files[0])
        with pytest.raises(Tampered, match=files[0].name):
            verified(out)


def test_many_drivers_together_keep_about_as_many_workers_as_the_concurrency(server, tmp_path):
    (tmp_path / "p").mkdir()
    for number in range(4):
        (tmp_path / f"p/d{number}.py").write_text(PAGES.replace("Page {", f"Page {number}.{{"))
    tasks = [{"id": f"t{number}", "driver": f"./d{number}.py", "options": {"steps": 2}} for number in range(4)]
    out = explore(server, tmp_path, {}, tasks=tasks, exploration={"episodes": 3}, limits={"concurrency": 3})
    assert 0 < rows(out, "SELECT max(score) FROM episodes")[0][0] <= 4


def test_check_says_how_far_it_is(project, monkeypatch, capsys):
    monkeypatch.setattr(check, "PROGRESS_SECONDS", 0.01)
    check_drivers(project)
    assert "cases read so far" in capsys.readouterr().err
