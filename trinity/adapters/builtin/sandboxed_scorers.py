"""Scorers that evaluate a model's text, and so run in a sandbox."""

import asyncio
import secrets
from importlib.resources import files
from typing import Any

from trinity.adapters.builtin.code_tests import failing_code, programs_of, runs_in
from trinity.core.errors import BadInput, require_extra
from trinity.core.text import clip
from trinity.sandbox.cells import LocalSandbox, SandboxFault
from trinity.sandbox.guest import SCRATCH

_SECONDS = 10
_MATH = r"""
import re
from math_verify import parse, verify

def run(inputs, carry):
    return verify(*map(read, inputs["texts"])), None

def read(text):
    is_a_formula = not re.search(r"\$|\\boxed|\\[(\[]|(?<![\\\w{])[A-Za-z]{2,} ", text)
    return parse(f"${text.rstrip('.')}$" if is_a_formula else text)
"""


class _SandboxedScorer:
    def __init__(self, source: str, package: str) -> None:
        self._source, self._loop, self._sandbox = source, asyncio.Runner(), LocalSandbox(_SECONDS, preload=[package])

    def _run(self, inputs: dict[str, Any]) -> Any:
        """Raises SandboxFault."""

        async def in_a_cell() -> Any:
            async with self._sandbox.cell() as cell:
                return (await cell.run(self._source, inputs, None))[0]

        return self._loop.run(in_a_cell())


class MathScorer(_SandboxedScorer):
    def __init__(self) -> None:
        require_extra('scorer = "math"', "math")
        super().__init__(_MATH, "math_verify")

    def is_equal(self, reply: str, answer: str) -> bool:
        try:
            return self._run({"texts": [answer, reply]}) is True
        except SandboxFault:
            return False


class CodeScorer(_SandboxedScorer):
    def __init__(self) -> None:
        super().__init__(files(__package__).joinpath("code_tests_guest.py").read_text(), "pytest")
        #: The tests that were seen to fail without a solution.
        self._sound: set[tuple[str, str]] = set()

    def failure(self, code: str, tests: str, starter: str) -> str | None:
        """Why the code fails its tests, or None if it passes. Raises BadInput for tests that can judge no reply."""
        if (tests, starter) not in self._sound:
            self._require_sound(tests, starter)
            self._sound.add((tests, starter))
        return self._test(code, tests, starter)[0]

    def _require_sound(self, tests: str, starter: str) -> None:
        """Tests that are never reached, or that catch their own failures, would let any reply win."""
        for code in [""] if runs_in(tests) else ["", failing_code(tests)]:
            why, missing = self._test(code, tests, starter)
            if why is None:
                raise BadInput(f"the tests {clip(tests, 80)!r} pass with no working code, so any reply would win")
            if missing:
                raise BadInput(
                    f"the tests {clip(tests, 80)!r} need the module {missing}, which the sandbox lacks. Install it; "
                    "or if it stands for the reply, call it `solution`"
                )

    def _test(self, code: str, tests: str, starter: str) -> tuple[str | None, str | None]:
        """Why it failed, and the module that was missing."""
        # The reply could write a result of its own to the sandbox's pipe. Only the test runner's carries this.
        token = secrets.token_hex()
        inputs = {"programs": programs_of(code, starter), "token": token, "scratch": SCRATCH}
        try:
            result = self._run(inputs | ({"runs": runs} if (runs := runs_in(tests)) else {"tests": tests}))
        except SandboxFault as fault:
            why = f"It {fault}."
        else:
            if isinstance(result, dict) and result.get("token") == token:
                return result["why"], result["missing"]
            why = "It did not let the tests finish."
        self._loop.run(self._sandbox.close())  # The pipe may hold more, which the next reply would be judged by.
        return why, None
