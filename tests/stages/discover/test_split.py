from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from trinity.stages.discover.arrange import CohortTask, source_groups, split

FRACTIONS, SEEDS = st.floats(0.01, 0.99), st.integers(0, 99)


@st.composite
def libraries(draw):
    ids = [f"t{number}" for number in range(draw(st.integers(1, 25)))]
    links = draw(st.lists(st.lists(st.sampled_from(ids), min_size=2, max_size=3), max_size=6))
    return {task: draw(st.tuples(st.sampled_from("abcd"), st.booleans(), st.booleans())) for task in ids}, links


def members_of(tasks, links):
    groups = source_groups(tasks, links)
    return [CohortTask(task, direction, groups[task], *flags) for task, (direction, *flags) in tasks.items()]


@given(libraries(), FRACTIONS, SEEDS)
def test_no_source_group_stands_on_both_sides_and_only_vouched_tasks_are_unseen(library, fraction, seed):
    tasks, links = library
    unseen, _ = split(members_of(tasks, links), fraction, seed)
    assert not any(unseen & {*link} for link in links if len({*link}) > 1)
    assert all(tasks[task][1] for task in unseen)


@given(libraries(), FRACTIONS, SEEDS)
def test_every_direction_trains_and_has_its_share_or_a_gap(library, fraction, seed):
    members = members_of(*library)
    unseen, gaps = split(members, fraction, seed)
    sizes = Counter(member.group for member in members)
    for direction, size in Counter(member.direction for member in members).items():
        own = [member for member in members if member.direction == direction]
        found, wanted = sum(member.id in unseen for member in own), min(size - 1, max(1, round(size * fraction)))
        free = [member for member in own if member.vouched and sizes[member.group] == 1]
        runnable = {member.id for member in own if member.runnable}
        needed = bool(runnable) and runnable <= {member.id for member in free}
        assert found == min(wanted, len(free) - needed) < size
        assert not runnable or runnable - unseen
        named = [(gap.found, gap.wanted) for gap in gaps if gap.direction == direction]
        assert named == [(found, wanted)] * (found < wanted)


@given(libraries(), FRACTIONS, SEEDS, st.randoms())
def test_the_order_of_the_input_changes_nothing(library, fraction, seed, chance):
    tasks, links = library
    shuffled = dict(chance.sample([*tasks.items()], len(tasks)))
    relinked = [link[::-1] for link in chance.sample(links, len(links))]
    assert source_groups(shuffled, relinked) == source_groups(tasks, links)
    assert split(members_of(shuffled, relinked), fraction, seed) == split(members_of(tasks, links), fraction, seed)
