import ast
import re
from pathlib import Path

import pytest

from trinity.flows.wording import for_forms

PACKAGE = Path(__file__).parents[2] / "trinity"


@pytest.mark.parametrize(
    ("said", "shown"),
    [
        ("Mend that, then run the same command to go on.", "Mend that, then launch the same form to go on."),
        ("Or: `trinity run --finish` tests it.", "Or: the `run` form (with `finish` on) tests it."),
        ("Run `trinity train`, or `trinity run` for all.", "Launch the `train` form, or the `run` form for all."),
        (
            "To keep them: trinity train PROJECT --from a/b --out NEW",
            "To keep them: the `train` form (`source`: a/b, `out`: a new folder)",
        ),
        ("Choose another --out.", "Choose another `out`."),
        ("Make one with `trinity init DIR`.", "Make one with `trinity init DIR` (in a terminal)."),
        ("`trinity discover status RUN` says.", "`trinity discover status RUN` (in a terminal) says."),
        ("`trinity evaluate --finish` seals it.", "`trinity evaluate --finish` (in a terminal) seals it."),
        ("See `trinity run it's`.", "See `trinity run it's` (in a terminal)."),
    ],
)
def test_a_command_becomes_its_form_or_is_said_to_need_a_terminal(said, shown):
    assert for_forms(said) == shown


def texts_in(file):
    """Its strings but for docstrings, with "train" for whatever is put into one."""
    tree = ast.parse(file.read_text())
    skipped = {node.value for node in ast.walk(tree) if isinstance(node, ast.Expr)}
    for node in ast.walk(tree):
        if isinstance(node, ast.JoinedStr):
            skipped.update(node.values)
            yield "".join(each.value if isinstance(each, ast.Constant) else "train" for each in node.values)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str) and node not in skipped:
            yield node.value


def test_no_message_of_a_stage_leaves_a_form_with_advice_for_a_terminal():
    folders = ("pipeline", "stages", "runtime", "ledger", "evaluation", "adapters", "config", "core")
    texts = [text for name in folders for file in (PACKAGE / name).rglob("*.py") for text in texts_in(file)]
    advice = re.compile(r"same command|\btrinity (?!process)[a-z]+[ `]| --(out|from|finish)\b")
    reworded = [re.sub(r"`[^`]+` \(in a terminal\)", "", for_forms(text)) for text in texts if advice.search(text)]
    assert len(reworded) > 25 and [text for text in reworded if advice.search(text)] == []
