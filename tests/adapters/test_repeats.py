import itertools
import string

import pytest

from trinity.adapters.repeats import wording_hashes

QUESTION = "How do I reset the password of my account?"
OTHERS = [{"q": f"Tell me about {word}.", "answer": "no"} for word in "abcdefghijkl"]


def are_repeats(one, other, **options):
    first, second, *_ = wording_hashes([{"answer": "x"} | one, {"answer": "x"} | other, *OTHERS], **options)
    return first == second


@pytest.mark.parametrize(
    "copy",
    [
        "how do i reset the password of my account",
        "How do I  reset the\npassword of my account ?!",
        "Hi there, how do I reset the password of my account? Thanks",
        "How do I reset the pasword of my acount?",
        "How do I reset the pass word of my account?",
        "\N{FULLWIDTH LATIN CAPITAL LETTER H}ow do I reset the password of my account?",
    ],
)
def test_a_retyped_question_is_a_repeat(copy):
    assert are_repeats({"q": QUESTION}, {"q": copy})


@pytest.mark.parametrize("field", ["id", "Ticket ID", "request_id", "uuid", "created_at", "user_id", "date", "split"])
def test_a_field_that_only_numbers_or_dates_a_row_is_ignored(field):
    assert are_repeats({"q": QUESTION, field: "1"}, {"q": QUESTION, field: "2"}, ignored=["split"])


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ({"q": "What is 3 + 4 in words?"}, {"q": "What is 3 + 5 in words?"}),
        ({"q": "What is 3 + 4 in words?"}, {"q": "What is 3 - 4 in words?"}),
        ({"q": "Is 3.5 a whole number?"}, {"q": "Is 35 a whole number?"}),
        ({"q": "Is Paris a capital city?"}, {"q": "Is Madrid a capital city?"}),
        ({"q": "Can I fly from Paris to Rome?"}, {"q": "Can I fly from Rome to Paris?"}),
        ({"q": QUESTION, "answer": "by mail"}, {"q": QUESTION, "answer": "by phone"}),
        ({"q": QUESTION, "amount": 5}, {"q": QUESTION, "amount": 6}),
        ({"q": QUESTION, "image": "A" * 300}, {"q": QUESTION, "image": "A" * 299 + "B"}),
    ],
)
def test_one_template_with_different_values_makes_different_cases(one, other):
    assert not are_repeats(one, other)


def test_similar_values_in_a_common_template_are_not_typing_errors():
    values = ["item" + "".join(letters) for letters in itertools.product(string.ascii_lowercase[:6], repeat=2)]
    cases = [{"q": f"Do you still sell {value} here?", "answer": "yes"} for value in values]
    assert len({own[0] for own in wording_hashes(cases)}) == len(cases)


def test_an_id_counts_where_nothing_else_tells_the_cases_apart_or_it_is_their_group():
    assert len({own[0] for own in wording_hashes([{"id": number, "q": QUESTION} for number in range(30)])}) == 30
    cases = [case | {"id": f"{copy} {case['q']}"} for case in OTHERS for copy in range(3)]
    assert [len({own[0] for own in wording_hashes(cases, group=group)}) for group in (None, "id")] == [12, 36]
