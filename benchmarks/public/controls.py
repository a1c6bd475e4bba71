"""The two controls on Trinity's result: the bare actor with as many tokens, and the modules with no actor."""

import re
from collections import Counter

from benchmarks.public.agent_code import bank_of
from benchmarks.public.bench import Bench, Point, Solver
from benchmarks.public.plan import EQUAL_TOKENS, MODULES_ONLY
from benchmarks.public.trinity_arm import exported
from trinity.core.data import compact
from trinity.core.model import Reply, Request
from trinity.core.schemas import objects_in, violation
from trinity.harness.module import Harness

_NUMBER = re.compile(r"-?\d[\d,]*(?:\.\d+)?")
#: How a program in the actor's place chooses among the answers that the modules mention.
_RULES = {
    "the first answer mentioned": lambda found: found[:1],
    "the last answer mentioned": lambda found: found[-1:],
    "the commonest answer mentioned": lambda found: [each for each, _ in Counter(found).most_common(1)],
    "no reply": lambda found: [],
}


async def equal_token_points(bench: Bench, trinity: Point) -> list[Point]:
    """On each case the bare actor checks its answer until it has used the tokens that Trinity's harness used."""
    return [await bench.test(EQUAL_TOKENS, bench.harnessed(Harness(), trinity.sealed_tokens))]


async def modules_only_points(bench: Bench) -> list[Point]:
    """The best of several programs in the actor's place. It is chosen in hindsight, which counts against Trinity."""
    harness, texts = exported(bench), {f"case/{row.id}": row.text for row in bench.task.sealed}
    whole = bench.harnessed(harness)
    played = dict(zip((row.id for row in bench.task.sealed), await bench.play(whole, bench.task.sealed), strict=True))

    async def solve(row, complete):
        """A case that the modules decided with no call would only come out the same again."""
        return await whole.solve(row, complete) if played[row.id].calls else played[row.id].answer

    points = [
        await bench.test(MODULES_ONLY, Solver(whole.key, solve), _Copier(rule, texts), note=f"with {name}")
        for name, rule in _RULES.items()
    ]
    if harness.searches_examples:
        bank = bank_of(bench)

        async def nearest(row, _):
            return bank.search(row.text, 1)[0][0].answer

        points.append(await bench.test(MODULES_ONLY, Solver("nearest", nearest), note="the nearest row's answer"))
    return [max(points, key=lambda point: sum(point.won.values()))]


class _Copier:
    """It reads only what the harness added to the last message, and not the case or the schema."""

    def __init__(self, rule, cases: dict[str, str]):
        self._rule, self._cases = rule, cases

    async def complete(self, request: Request) -> Reply:
        schema = request.reply_schema and request.reply_schema["properties"]["answer"]
        # With tool modules, the action is the first of two choices.
        schema = schema["anyOf"][0] if schema and "anyOf" in schema else schema
        added = request.messages[-1].text.replace(self._cases[request.address], "").replace(compact(schema), "")
        chosen = self._rule(_mentioned(added, schema))
        return Reply.of("" if not chosen else f'{{"answer": {chosen[0]}}}' if schema else f"Answer: {chosen[0]}")


def _mentioned(text: str, schema: dict | None) -> list[str]:
    """The legal answers in a text, in order, as JSON. For a reply in free text, these are its numbers."""
    if schema is None or schema.get("type") in ("number", "integer"):
        return [number.replace(",", "") for number in _NUMBER.findall(text)]
    if "enum" not in schema:
        return [compact(value) for _, _, value in objects_in(text) if not violation(value, schema)]
    plain = text.replace("_", " ").casefold()
    names = {str(each).replace("_", " ").casefold(): compact(each) for each in schema["enum"]}
    pattern = "|".join(map(re.escape, sorted(names, key=len, reverse=True)))
    return [names[name] for name in re.findall(rf"(?<!\w)(?:{pattern})(?!\w)", plain)] or [*names.values()][:1]
