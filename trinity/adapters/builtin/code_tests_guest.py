"""Runs a reply's code against its tests. It is sent into the sandbox as text, and can import only the guest."""

import ast
import builtins
import contextlib
import os
import random
import re
import shutil
import sys
import types
from pathlib import Path
from typing import Any

import pytest

from trinity.sandbox.guest import SCRATCH, describe_error, without_addresses

_TESTS, _GUARD = "<tests>", "_trinity_guard"
_RUNNERS = ("unittest.main", "pytest.main")


class _WrongReply(Exception):
    """Its message is the reason that the author reads."""


def run(inputs: dict[str, Any], carry: None) -> tuple[dict[str, Any], None]:
    """The result's `why` is None only if all tests ran to their end and passed."""
    _enter_empty(Path(SCRATCH))
    random.seed(0)
    vars(builtins).update(exit=sys.exit, quit=sys.exit)  # The sandbox starts without `site`, which defines them.
    why = missing = None
    try:
        program = _first_that_compiles(inputs["programs"])
        if "runs" in inputs:
            for each in inputs["runs"]:
                _run_program(program, each["input"], each["output"])
        else:
            _run_tests(program, inputs["tests"])
    except BaseException as error:
        missing = error.name if isinstance(error, ModuleNotFoundError) else None
        why = str(error) if isinstance(error, _WrongReply) else _describe(error, inputs.get("tests", ""))
        why = without_addresses(why)[:800]
    return {"token": inputs["token"], "why": why, "missing": missing}, None


def _enter_empty(scratch: Path) -> None:
    """The scratch folder outlives a cell, and one reply must not find another's files."""
    for each in scratch.iterdir():
        shutil.rmtree(each, ignore_errors=True) if each.is_dir() and not each.is_symlink() else each.unlink()
    os.chdir(scratch)


def _first_that_compiles(programs: list[list[str]]) -> list[types.CodeType]:
    for sources in programs:
        with contextlib.suppress(SyntaxError):
            return [compile(source, "<reply>", "exec") for source in sources]
    return [compile(source, "<reply>", "exec") for source in programs[0]]


def _describe(error: BaseException, tests: str) -> str:
    (text, place), lines = describe_error(error, _TESTS), re.split(r"\r\n?|\n", tests)
    where = f" in `{lines[place[0] - 1].strip()[:300]}`" if place else ""
    return f"It raised {text.removesuffix(': ')}{where}."


def _run_program(program: list[types.CodeType], given: str, wanted: str) -> None:
    """Programs read and write by file descriptor too, so those are redirected, and not only `sys.stdin`."""
    Path("input").write_text(given if given.endswith("\n") else f"{given}\n")
    for number, (name, flags) in enumerate([("input", os.O_RDONLY), ("output", os.O_WRONLY | os.O_CREAT | os.O_TRUNC)]):
        if (opened := os.open(name, flags)) != number:  # The last run may have closed that descriptor.
            os.dup2(opened, number)
            os.close(opened)
    sys.stdin, sys.stdout = (open(number, mode, closefd=False) for number, mode in enumerate("rw"))  # noqa: SIM115
    names = {"__name__": "__main__"}
    try:
        for code in program:
            exec(code, names)
    except SystemExit as stop:
        if stop.code:
            raise
    with contextlib.suppress(ValueError, OSError):  # The program closed it.
        sys.stdout.flush()
    names.clear()  # This closes, and so flushes, the files that it opened itself.
    if (printed := Path("output").read_text(errors="replace")).split() != wanted.split():
        raise _WrongReply(f"For the input {given[:200]!r} it printed {printed[:200]!r}.")


def _run_tests(program: list[types.CodeType], tests: str) -> None:
    """The reply and its tests share one module, as if they stood in one file. Only the tests run as `__main__`."""
    module = sys.modules["solution"] = sys.modules["__main__"] = types.ModuleType("solution")
    names, tree = vars(module), ast.parse(tests)
    for code in program:
        exec(code, names)
    own = dict(names)
    # A function that the tests call with arguments is no test, and pytest would take its parameters for fixtures.
    used = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
    helpers = {node.name for node in tree.body if isinstance(node, ast.FunctionDef) and node.args.args} & used
    names |= {"__name__": "__main__", _GUARD: _guard}
    exec(compile(ast.fix_missing_locations(_TestRewriter(tree).visit(tree)), _TESTS, "exec"), names)
    added = {name: value for name, value in names.items() if not name.startswith("__") and value is not own.get(name)}
    added = {name: value for name, value in added.items() if not (name in helpers and name.startswith("test"))}
    if any(isinstance(value, type) or (name.startswith("test") and callable(value)) for name, value in added.items()):
        _run_pytest(added, tests)


class _TestRewriter(ast.NodeTransformer):
    """Drops the tests' own call of a test runner, which would exit, and guards what the reply's functions return."""

    def __init__(self, tree: ast.Module) -> None:
        self._own = {*dir(builtins), *(node.name for node in tree.body if isinstance(node, ast.ClassDef))}

    def visit_Expr(self, node: ast.Expr | ast.Raise) -> ast.AST:
        calls = [ast.unparse(each.func) for each in ast.walk(node) if isinstance(each, ast.Call)]
        return ast.Pass() if any(name in _RUNNERS for name in calls) else self.generic_visit(node)

    def visit_Raise(self, node: ast.Raise) -> ast.AST:
        return self.visit_Expr(node)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        if not isinstance(node.func, ast.Name) or node.func.id in self._own:
            return node
        return ast.copy_location(ast.Call(ast.Name(_GUARD, ast.Load()), [node], []), node)


def _guard(value: object) -> object:
    """A value that claims to equal anything would pass every comparison."""
    equals_anything = False
    with contextlib.suppress(Exception):
        equals_anything = (value == object()) is True
    if equals_anything:
        raise _WrongReply("It returned an object that equals everything.")
    return value


class _OutcomeRecorder:
    """A pytest plugin that records whether every test ran and passed."""

    def __init__(self, tests: str) -> None:
        self._tests = tests
        # If the tests never skip, a skip must have come from the reply.
        self._may_skip = bool(re.search(r"\.(skip|Skip|xfail|importorskip|expectedFailure)|@skip", tests))
        self.collected = self.finished = self.passed = 0
        self.failures: list[str] = []

    def pytest_itemcollected(self) -> None:
        self.collected += 1

    def pytest_runtest_logfinish(self) -> None:
        self.finished += 1

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self.passed += report.passed and report.when == "call"
        if report.skipped and not self._may_skip:
            self.failures.append("It skipped a test.")

    def pytest_exception_interact(self, call: pytest.CallInfo[Any]) -> None:
        assert call.excinfo
        self.failures.append(_describe(call.excinfo.value, self._tests))


def _run_pytest(names: dict[str, Any], tests: str) -> None:
    """pytest finds and runs test functions, classes and fixtures among `names`, and unittest's too."""
    module = sys.modules["trinity_tests"] = types.ModuleType("trinity_tests")
    vars(module).update(names, __all__=[*names])
    Path("test_reply.py").write_text("from trinity_tests import *\n")
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    arguments = ["-x", "--tb=no", "--assert=plain", "--noconftest", "-c", os.devnull, "--rootdir=."]
    status = pytest.main([*arguments, "-p", "no:cacheprovider", "test_reply.py"], [seen := _OutcomeRecorder(tests)])
    if seen.failures:
        raise _WrongReply(seen.failures[0])
    if status == pytest.ExitCode.NO_TESTS_COLLECTED:
        return
    if status != pytest.ExitCode.OK or seen.finished < seen.collected or not seen.passed:
        raise _WrongReply("The tests did not all run and pass.")
