from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from trinity.ledger.records.discovery import LibraryTask
from trinity.stages.discover.arrange import source_groups, split

FRACTIONS, SEEDS = st.floats(0.01, 0.99), st.integers(0, 99)
KINDS = [
    {"direction": direction, "audited": audited, "published": published, "status": status}
    for direction in "abc"
    for audited, published in [(True, True)] * 3 + [(True, False), (False, True)]
    for status in ("runnable", "needs-driver", "listed")
]


@st.composite
def libraries(draw):
    ids = [f"t{number}" for number in range(draw(st.integers(1, 12)))]
    links = draw(st.lists(st.lists(st.sampled_from(ids), min_size=2, max_size=3), max_size=3))
    return {task: draw(st.sampled_from(KINDS)) for task in ids}, links


def outcome(kinds, links, fraction, seed):
    """The tasks with their cohorts, and the gaps."""
    groups = source_groups(kinds, links)
    tasks = [LibraryTask.model_construct(id=task, group=groups[task], **kind) for task, kind in kinds.items()]
    return split(tasks, fraction, seed)


def may_be_unseen(task):
    return task.audited and task.published and task.status != "listed"


@given(libraries(), FRACTIONS, SEEDS)
def test_no_source_group_is_on_both_sides_and_only_audited_published_tasks_are_unseen(library, fraction, seed):
    unseen = [task for task in outcome(*library, fraction, seed)[0] if task.cohort == "unseen"]
    assert not any(task.id in link for task in unseen for link in library[1] if len({*link}) > 1)
    assert all(map(may_be_unseen, unseen))


@given(libraries(), FRACTIONS, SEEDS)
def test_every_direction_trains_and_has_its_share_or_a_gap(library, fraction, seed):
    tasks, gaps = outcome(*library, fraction, seed)
    sizes = Counter(task.group for task in tasks)
    for direction, size in Counter(task.direction for task in tasks).items():
        if size == 1:
            continue
        own = [task for task in tasks if task.direction == direction]
        unseen, wanted = {task.id for task in own if task.cohort == "unseen"}, max(1, round(size * fraction))
        free = {task.id for task in own if may_be_unseen(task) and sizes[task.group] == 1}
        runnable, wanted = {task.id for task in own if task.status == "runnable"}, min(size - 1, wanted)
        needed = bool(runnable) and runnable <= free
        assert len(unseen) == min(wanted, len(free) - needed) < size
        assert not runnable or runnable - unseen
        named = [(gap.found, gap.wanted) for gap in gaps if gap.direction == direction]
        assert named == [(len(unseen), wanted)] * (len(unseen) < wanted)


@given(st.lists(st.sampled_from("abcdef"), min_size=12, max_size=12), SEEDS)
def test_a_dozen_unrelated_tasks_give_at_least_four_unseen_ones(directions, seed):
    kinds = {f"t{number}": KINDS[0] | {"direction": each} for number, each in enumerate(directions)}
    assert 4 <= sum(task.cohort == "unseen" for task in outcome(kinds, [], 18 / 46, seed)[0]) <= 6


@given(SEEDS)
def test_tasks_that_cannot_be_run_do_not_take_the_unseen_places_of_those_that_can(seed):
    tasks, _ = outcome({f"t{number}": KINDS[number >= 5] for number in range(20)}, [], 0.4, seed)
    assert sum(task.cohort == "unseen" and task.status == "runnable" for task in tasks) == 2


@given(libraries(), FRACTIONS, SEEDS, st.randoms(use_true_random=True))
def test_the_order_of_the_input_changes_nothing(library, fraction, seed, chance):
    kinds, links = library
    shuffled = dict(chance.sample([*kinds.items()], len(kinds)))
    relinked = [link[::-1] for link in chance.sample(links, len(links))]
    (tasks, gaps), (again, same_gaps) = (
        outcome(kinds, links, fraction, seed),
        outcome(shuffled, relinked, fraction, seed),
    )
    assert {task.id: task for task in tasks} == {task.id: task for task in again} and gaps == same_gaps
