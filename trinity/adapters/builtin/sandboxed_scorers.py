"""Scorers that evaluate a model's text, and so run in a sandbox."""

import asyncio

from trinity.core.data import JsonObject
from trinity.core.extras import require_extra
from trinity.core.sandbox import SandboxFault
from trinity.sandbox.workers import Workers

_SECONDS = 10
_SOURCES = {
    "math": r"""
import re
from math_verify import parse, verify

def run(inputs, carry):
    return verify(*map(read, inputs["texts"])), None

def read(text):
    is_a_formula = not re.search(r"\$|\\boxed|\\[(\[]|(?<![\\\w{])[A-Za-z]{2,} ", text)
    return parse(f"${text.rstrip('.')}$" if is_a_formula else text)
""",
    "tests": """
def run(inputs, carry):
    tests, code = inputs["texts"]
    exec(code, names := {"__name__": "solution"})
    own = dict(names)
    exec(tests, names)
    for name, test in [*names.items()]:
        if name.startswith("test") and callable(test) and test is not own.get(name):
            test()
    return True, None
""",
}
NAMES = tuple(_SOURCES)


class SandboxedScorer:
    def __init__(self, name: str) -> None:
        if name == "math":
            require_extra('scorer = "math"', "math")
        self._source, self._loop = _SOURCES[name], asyncio.Runner()
        self._sandbox = Workers(_SECONDS, preload=["math_verify"] * (name == "math"))

    def __call__(self, reply: str, answer: str) -> tuple[bool, str | None]:
        """Whether the reply is right, and what it raised."""
        return self._loop.run(self._run({"texts": [answer, reply]}))

    async def _run(self, inputs: JsonObject) -> tuple[bool, str | None]:
        async with self._sandbox.cell() as cell:
            try:
                return (await cell.run(self._source, inputs, None))[0] is True, None
            except SandboxFault as fault:
                return False, f"It {fault}."
