import pytest
from hypothesis import given
from hypothesis import strategies as st

from trinity.stages.discover.documents.passages import PassageIndex, joined, locate, passages_of


@pytest.mark.parametrize(
    ("quote", "text"),
    [
        ("the final effect", "the \ufb01nal e\ufb00ect"),
        ("a navigation task", "a navi-\ngation task"),
        ("a navigation task", "a navi\xadgation\r\n   task"),
        ("a well-known level", "a well-\nknown level"),
        ("a specified goal", "a speci-\n\ufb01ed goal"),
        ('the agent\'s "goal"', "the agent\u2019s \u201cgoal\u201d"),
        ("a reward of -1", "a reward of \u22121"),
        ("Partial reward: half", "Partial reward:** half"),
        ("caf\xe9 orders", "Cafe\u0301 orders"),
        ("\u8d64\u3044\u7389", "\u8d64\u3044\u7389"),
    ],
)
def test_a_true_quote_survives_typesetting_and_gives_the_sources_own_words(quote, text):
    start, end = locate(quote, whole := f"Before. {text} After.")
    assert whole[start:end] == text


@pytest.mark.parametrize(
    ("quote", "text"),
    [
        ("a reward of 1", "a reward of -1"),
        ("1 for failure", "-1 for failure"),
        ("a reward of 1", "a reward of 1.5"),
        ("5 for success", "0.5 for success"),
        ("at most 12 steps", "at most 1 2 steps"),
        ("at most 102 steps", "at most 10\xb2 steps"),
        ("possible to win", "impossible to win"),
        ("possible to win", "im-\npossible to win"),
        ("the agent can", "the agent cannot"),
        ("the agent may move", "the agent may not move"),
        ("first ... last", "first and then last"),
        ("when x < y", "when x > y"),
        ("the value ab", "the value a-b"),
        (" ", "anything at all"),
    ],
)
def test_a_quote_that_says_something_else_is_not_found(quote, text):
    assert locate(quote, text) is None


WORDS = st.lists(st.text("abcdefil", min_size=1, max_size=8), min_size=1, max_size=8)


@given(WORDS, st.data())
def test_any_run_of_words_is_found_however_the_lines_break(words, data):
    first = data.draw(st.integers(0, len(words) - 1))
    quoted = words[first : data.draw(st.integers(first + 1, len(words)))]
    broken = [f"{word[:2]}-\n{word[2:]}" if len(word) > 3 and data.draw(st.booleans()) else word for word in words]
    text = "".join(word + data.draw(st.sampled_from([" ", "\n", "  \n "])) for word in broken)
    assert locate(" ".join(quoted), text.replace("fi", "\ufb01")) is not None
    assert locate(" ".join([*quoted, "z"]), text) is None


@given(st.text("ab #.\n\f", max_size=300), st.integers(1, 60))
def test_passages_fit_and_together_are_the_whole_text(text, most):
    passages = [*passages_of("s", "p", text, most)]
    assert all(0 < len(each.text) <= most and text[each.start : each.end] == each.text for each in passages)
    assert "".join(each.text for each in joined(reversed(passages))) == text


def test_a_query_is_only_words_and_finds_the_parts_of_a_name():
    index = PassageIndex()
    for source, text in {"one": "GoToObj is a level.", "two": "On navi-\ngation."}.items():
        index.add(passages_of(source, source, text, 100))
    assert index.sources('obj" NEAR( * OR', 5) == ("one",)
    assert index.sources("navigating", 5) == ("two",)
    assert index.sources("?!", 5) == ()
