import io

import pytest
from PIL import Image

from tests.support.harnesses import with_sandbox
from trinity import Observation
from trinity.harness.module import Harness
from trinity.harness.router import (
    Candidate,
    PastRecord,
    PublicTask,
    RouterSettings,
    Routing,
    choose,
    contenders,
    similar_records,
)
from trinity.harness.starters import starters

BARE = Candidate(name="bare", harness=Harness())
BY_NAME = {
    each.module.id: Candidate(name=each.module.id, harness=Harness(modules=(each.module,))) for each in starters()
}
CANDIDATES = [BARE, BY_NAME["counter"], BY_NAME["calculator"]]


def task(text):
    return PublicTask(id="new", description="", openings=((Observation(text=text), {}),))


def record(candidate, wins, task="new", opening=""):
    return PastRecord(task=task, opening=opening, harness=candidate.harness.id, wins=wins, episodes=5, cost=5)


def route(public, letter, records=()):
    async def ask(prompt, wanted, images):
        return wanted.parse({"harness": letter})

    routing, settings = Routing(candidates=CANDIDATES, records=records), RouterSettings(prunes=False)
    return with_sandbox(lambda sandbox: choose(public, routing, settings, sandbox, ask)).candidate.name


def test_on_a_new_task_the_harness_that_speaks_is_listed_first_and_the_model_still_decides():
    assert [route(task("What is 3 * 4?"), letter) for letter in "ABC"] == ["calculator", "counter", "bare"]


def test_practice_on_the_task_itself_outranks_speaking():
    assert route(task("What is 3 * 4?"), "A", [record(BARE, 4), record(BY_NAME["calculator"], 1)]) != "calculator"


def test_a_practised_task_that_nothing_speaks_to_lists_the_bare_agent_first():
    assert route(task("Name a bird."), "A", [record(BARE, 0), record(BY_NAME["calculator"], 0)]) == "bare"


def test_the_router_reads_at_most_ten_records_and_the_most_similar_first():
    records = [record(BARE, 0, f"far {n}", "Go to the key.") for n in range(12)] + [
        record(BARE, 0, "near", "What is 1?")
    ]
    similar = similar_records(task("What is 3 * 4?"), records)
    assert (len(similar), similar[0].task) == (10, "near")


@pytest.mark.parametrize(
    ("bare", "helped", "episodes", "left"),
    [(0, 5, 5, ["helped"]), (4, 0, 5, ["bare", "untried"]), (1, 3, 5, ["bare", "helped", "untried"]), (0, 2, 2, None)],
)
def test_the_router_is_not_offered_a_harness_that_practice_on_the_task_has_clearly_beaten(bare, helped, episodes, left):
    candidates = [BARE] + [Candidate(name=name, harness=Harness().with_skill(name)) for name in ("helped", "untried")]
    records = [
        PastRecord(task="t", opening="", harness=each.harness.id, wins=wins, episodes=episodes, cost=0)
        for each, wins in zip(candidates, (bare, helped), strict=False)
    ]
    assert [each.name for each in contenders("t", candidates, records)] == (left or ["bare", "helped", "untried"])
    assert contenders("another", candidates, records) == candidates


@pytest.mark.parametrize(("most", "sent"), [(0, 0), (2, 2), (4, 3)])
def test_the_router_sees_the_tasks_images_if_it_reads_any_and_its_reason_is_kept(most, sent):
    Image.new("RGB", (2, 2)).save(picture := io.BytesIO(), "PNG")
    public = PublicTask(id="new", description="", openings=[(Observation(images=[picture.getvalue()]), {})] * 3)

    async def ask(prompt, wanted, images):
        return wanted.parse({"harness": "A", "reason": f"{len(images)} {'images are' in prompt}"})

    routing = Routing(candidates=CANDIDATES, records=())
    choice = with_sandbox(lambda sandbox: choose(public, routing, RouterSettings(), sandbox, ask, most))
    assert choice.reason == f"{sent} {sent > 0}" and len(choice.offers) == 3
