"""Runs of `optimize` that end in each way, and a user who does what a next step says, as it is written."""

import ast
import contextlib
import itertools
import json
import re
from dataclasses import dataclass, field, replace
from pathlib import Path

import trinity
from tests.support import shop_agents
from tests.support.shop_model import FEE, RULE, ShopModel, shopkeeper
from trinity.api import Optimized

IDLE, SMALL_ORDERS = "Be polite.", "Add the fee to items under 500."


def model(body):
    """The shopkeeper, who also knows a rule with an exception."""
    said, answer = json.dumps(body), shopkeeper(body)
    if "gift" in said:
        return "It is free."
    is_small = int(re.search(r"item(\d+)", said)[1]) < 500
    return str(int(answer) + FEE) if isinstance(answer, str) and SMALL_ORDERS in said and is_small else answer


def case(number, fee=FEE, **more):
    return {"question": f"What do item{number} and item1 cost?", "answer": str(3 * number + 3 + fee)} | more


def rarely_helped(number):
    """One in four is won with the fee. Nothing wins the others."""
    return case(number, FEE if number % 4 == 0 else 1)


def sometimes_a_gift(number):
    return case(number) if number % 5 else {"question": f"What does gift {number} cost?", "answer": "It is free."}


def is_right(case, output):
    return output == case["answer"]


def raises(case, output):
    return output == case["expected"]


@dataclass(frozen=True)
class Call:
    """One call of `optimize`. Its proposer adds each of `rules` in turn."""

    cases: list
    rules: tuple = (RULE,)
    #: Makes the case of a number, when the user is asked for new ones.
    source: object = case
    arguments: dict = field(default_factory=dict)

    def make(self, folder):
        def propose(harness, episodes):
            rule = next(rules, None)
            return rule and harness.model_copy(update={"system_prompt": f"{shop_agents.PROMPT}\n{rule}"})

        rules = iter(self.rules)
        usual = {"score": is_right, "max_episodes": 24, "propose": propose, "out": "run"}
        with ShopModel(model) as shop, contextlib.chdir(folder):
            return trinity.optimize(shop_agents.with_openai, self.cases, model=shop.table(), **usual | self.arguments)

    def following(self, how, **mended):
        """The call that a step describes. `mended` holds what it leaves to the user."""
        cases, arguments = self.cases, self.arguments | mended
        fresh = r"Add (\d+) new cases with the key `(\w+)` set to `test`, and set it to `train` in the old"
        if asked := re.search(fresh, how):
            new = (self.source(number) | {asked[2]: "test"} for number in itertools.count(600))
            cases = [each | {asked[2]: "train"} for each in cases] + [*itertools.islice(new, int(asked[1]))]
        for name, text in re.findall(r"`(\w+)=([^`]+)`", how):
            value = ast.literal_eval(text)
            arguments[name] = arguments.get(name, {}) | value if name == "settings" else value
        return replace(self, cases=cases, arguments=arguments)


USUAL = [*map(case, range(20))]
CALLS = {
    "no change": Call([*map(sometimes_a_gift, range(20))], (IDLE, RULE), sometimes_a_gift),
    "unproven": Call([*map(rarely_helped, range(30))], source=rarely_helped),
    # The fee is due on every case that training sees, and on none that is tested.
    "harm": Call(
        [case(number, split="train") for number in range(12)] + [case(500 + n, 0, split="test") for n in range(12)],
        (RULE, SMALL_ORDERS),
        lambda number: case(number, 0),
        {"settings": {"task": {"split": "split"}}},
    ),
    "raising scorer": Call(USUAL, arguments={"score": raises}),
}


@dataclass
class Ended:
    call: Call
    folder: Path
    #: None if the call raised.
    result: Optimized | None

    @property
    def run(self):
        return self.folder / "run"


def end(name, folder):
    try:
        return Ended(CALLS[name], folder, CALLS[name].make(folder))
    except trinity.TrinityError as error:
        assert name == "raising scorer", error
        return Ended(CALLS[name], folder, None)
