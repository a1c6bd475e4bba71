"""What the search tells its author about a draft and about the losses, in whole runs."""

import re
from types import SimpleNamespace

from tests.support.projects import TASKS, run
from tests.support.reader import ANSWERED, Reader, draft, move, replays, search_project
from tests.support.server import ModelServer
from trinity.reports.metrics import measure
from trinity.reports.page import page_of
from trinity.stages.pipeline.stages import WHOLE_RUN
from trinity.stages.train.proposers.tools import Lookups

TRAINING = WHOLE_RUN[:4]
#: Enough for one proposal and a short race.
BRIEF = {"max_episodes": 18}
#: It learns what the answers are to the two terms, from the solved cases.
LEARNER = """
import re, numpy
def terms(text):
    return [*map(int, re.search(r"(\\d+) [+] (\\d+)", text).groups())]
def fit(examples, parameters):
    return numpy.linalg.lstsq([terms(each["text"]) for each in examples], [each["answer"] for each in examples])[0]
def run(inputs, carry):
    return round(inputs["fitted"] @ terms(inputs["observation"]["text"])), None
"""


def test_an_act_module_is_scored_on_solved_cases_for_free_and_its_harness_needs_no_call(tmp_path):
    source = (
        "import re\ndef run(inputs, carry):\n"
        "    a, b = map(int, re.search(r'(\\d+) [+] (\\d+)', inputs['observation']['text']).groups())\n"
        "    return a + b + WRONG, None"
    )
    half, whole = ([draft(source.replace("WRONG", each), hook="act")] for each in ("a % 2", "0"))
    author = Reader(
        move("try", modules=half),
        move(modules=half),
        move("try", base="1", modules=whole),
        move(base="1", modules=whole),
    )
    with ModelServer(author) as server:
        out = run(search_project(tmp_path / "p", server.url, driver=ANSWERED), tmp_path / "run")
    right = int(
        re.search(r"decide 20 without the model, and give exactly the known answer in (\d+)", author.prompts[1])[1]
    )
    assert 0 < right < 20 and author.prompts[1].count("; known: ") == min(20 - right, 12)
    assert f"in 20.\nThe base gives it in {right}: {20 - right} are gained and 0 lost" in author.prompts[3]
    assert "at 0.0 times the tokens" in author.prompts[2]
    assert measure([out]).runs[0].overall.trained == 1 and "adder" in str(page_of([out])) and replays(out)


def test_a_slow_trial_is_cut_short_and_a_replay_reads_what_it_said(tmp_path, monkeypatch):
    modules = [draft("def run(inputs, carry):\n    return 1, None", hook="act")]
    author = Reader(move("try", modules=modules), move(modules=modules))
    with ModelServer(author) as server, monkeypatch.context() as patch:
        patch.setattr("trinity.stages.train.proposers.tools.MOST_SECONDS", 0)
        out = run(
            search_project(tmp_path / "p", server.url, driver=ANSWERED, training=BRIEF), tmp_path / "run", TRAINING
        )
    assert "Of 1 solved" in author.prompts[1] and "too few for all 20" in author.prompts[1] and replays(out)


def test_a_module_that_fits_is_tried_beside_the_drafts_other_modules_and_then_delivered(tmp_path):
    learner = draft(LEARNER, id="learner", hook="act", inputs=["observation", "fitted"])
    author = Reader(move("try", modules=[learner, draft()]), move(modules=[learner]))
    with ModelServer(author) as server:
        tasks = [TASKS[0] | {"split": {"practice": 8, "gate": 6, "test": 2}}]
        out = run(
            search_project(tmp_path / "p", server.url, driver=ANSWERED, tasks=tasks, training=BRIEF), tmp_path / "run"
        )
    assert "exactly the known answer in 8." in author.prompts[1]
    assert "adder acts in" in author.prompts[1] and "learner acts in" not in author.prompts[1]
    assert measure([out]).runs[0].overall.trained == 1 and replays(out)


def test_the_listed_losses_are_those_that_remain_and_count_each_case_once():
    leader, other = object(), object()
    played = [(other, "fixed", 0), (leader, "fixed", 1), (other, "fixed", 0), (other, "unplayed", 0)]
    played += [(leader, "still", 0), (leader, "still", 0), (other, "still", 1)]
    episodes = [
        (by, SimpleNamespace(address=n, task="t", case=SimpleNamespace(id=case), value=value, steps=(), reason=case))
        for n, (by, case, value) in enumerate(played)
    ]
    assert Lookups(None, SimpleNamespace(episodes=episodes, leader=leader), []).commonest_losses() == [
        ("unplayed", [4]),
        ("still", [6]),
    ]
