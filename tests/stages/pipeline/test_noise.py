from datetime import datetime, timedelta

import pytest

from trinity.stages.pipeline.edit_check import is_noise

FORMS = ["%Y-%m-%d", "%Y-%m-%dT%H:%M:%S.%f", "%A, %B %d, %Y", "%d %b %Y at %I:%M %p", "%m/%d/%Y", "%A", "%H:%M", "%s"]


@pytest.mark.parametrize("form", [*FORMS, "%B %Y", "%Y%m%d", "(%d.%m.%y)"])
def test_the_clock_is_noise_but_an_edit_beside_it_is_not(form):
    then, now = ((datetime.now() - timedelta(days=ago, minutes=ago)).strftime(form) for ago in (40, 0))
    assert is_noise(f"Now is {then} and the limit is 50.", [f"Now is {now} and the limit is 50."])
    assert not is_noise(f"Now is {then} and the limit is 50.", [f"Now is {now} and the limit is 60."])


@pytest.mark.parametrize(
    ("recorded", "fresh"),
    [
        ("Refunds end on 2019-03-31.", ["Refunds end on 2019-04-30."] * 2),
        ("First greet. Then ask.", ["Then ask. First greet."] * 2),
        ("One line", ["One\nline"] * 2),
        ("Answer. id-ab", ["Answer well. id-cd", "Answer well. id-ef"]),
        ("Answer very well. id-ab", ["Answer well. id-cd", "Answer well. id-ef"]),
    ],
)
def test_a_fixed_date_a_new_order_and_a_word_beside_a_random_id_are_edits(recorded, fresh):
    assert not is_noise(recorded, fresh)


def test_what_also_differs_between_fresh_samples_is_noise():
    assert is_noise("Answer. id-ab", ["Answer. id-cd", "Answer. id-ef"])
    assert not is_noise("Answer. id-ab", ["Answer. id-cd"])
