"""Reading a coding task's tests in the layouts that data sets use, and running a reply's code against them."""

import ast
import builtins
import contextlib
import re
import secrets
from collections.abc import Iterator, Mapping, Sequence
from importlib.resources import files
from typing import Any

from trinity.core.data import legible, parse_json
from trinity.core.errors import BadInput
from trinity.core.text import clip
from trinity.sandbox.cells import LocalSandbox, SandboxedFunction, SandboxFault

#: Columns, by `column_name`. Setup runs after the reply, since MBPP's builds objects of the reply's classes.
_SETUP = ("test imports", "test setup code", "test setup", "setup code")
_STARTERS = ("complete prompt", "code prompt", "prompt", "starter code", "declaration")
SOLUTIONS = ("canonical solution", "solution", "code")
_CHECKING_CALL = re.compile(r"_?assert.*|fail.*|raises|warns")
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


def runs_in(cell: object) -> list[dict[str, str]] | None:
    """The inputs and outputs that a cell lists for a whole program, as in APPS, CodeContests and LiveCodeBench."""
    if isinstance(cell, str) and cell.startswith(("[", "{")):
        with contextlib.suppress(ValueError):
            cell = parse_json(cell)
    if not cell or not all(isinstance(each, dict) for each in (cell if isinstance(cell, list) else [cell])):
        return None
    groups: Any = cell if isinstance(cell, list) else [cell]
    runs = []
    for group in groups:
        given, wanted = (group.get(name, group.get(f"{name}s")) for name in ("input", "output"))
        if given is None or wanted is None:
            return None
        if group.get("fn_name") or group.get("testtype") == "functional":
            raise ValueError("lists a function's arguments, and not a program's input; write them as assert statements")
        given, wanted = (each if isinstance(each, list) else [each] for each in (given, wanted))
        if not given or len(given) != len(wanted):
            raise ValueError("must have at least one input, and one output for each")
        runs += [{"input": _lines(one), "output": _lines(other)} for one, other in zip(given, wanted, strict=True)]
    return runs


def complete_tests(tests: Sequence[str], question: str, cells: Mapping[str, Any]) -> tuple[str, ...]:
    """Add the row's setup, and the call of a `check` that is only defined. Raises ValueError if no test would run."""
    setup = [_lines(cells[name]) for name in _SETUP if cells.get(name)]
    try:
        tree = ast.parse("\n".join([*setup, *tests]))
    except (SyntaxError, RecursionError, MemoryError) as error:
        raise ValueError(f"is not Python: {error}") from None
    defined = {node.name for node in tree.body if isinstance(node, _DEFINITIONS)}
    if "check" in defined - {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}:
        stub = _stub_in(starter_of(question, cells))
        if not (entry := cells.get("entry point") or (stub and stub.name)):
            raise ValueError("defines check() and never calls it; name the function to test in a column entry_point")
        tests = [*tests, f"check({entry})"]
        tree.body += ast.parse(f"check({entry!r})").body
    if not any(map(_is_a_check, _reachable(tree))):
        raise ValueError("has no assert that would run; put some at its top level, in test_ functions or in a TestCase")
    return (*setup, *tests)


def starter_of(question: str, cells: Mapping[str, Any]) -> str:
    """The code that ends in the function that is to be written, as HumanEval's prompt does. Empty if there is none."""
    texts = [question, *(cells[name] for name in _STARTERS if isinstance(cells.get(name), str))]
    return next((text for text in texts if _stub_in(text)), "")


def _programs_of(code: str, starter: str) -> list[list[str]]:
    """The programs that a reply's code may stand for, each as its sources. The first that compiles is meant."""
    if (stub := _stub_in(starter)) is None:
        return [[code]]
    # The stub itself is left out, or it would stand in for a function that the reply did not write.
    before = "\n".join(starter.split("\n")[: min(each.lineno for each in [stub, *stub.decorator_list]) - 1])
    # A body may come as it would stand in the file, with its first line stripped, or with no indentation at all.
    bodies = [code, f"    {code}", "    " + code.replace("\n", "\n    ")]
    return [[before, code], *([f"{starter}\n{body}"] for body in bodies)]


def unnamed_call(tests: str, task: str, cells: Mapping[str, Any]) -> str | None:
    """The tests' first call of a function that the task never names. MBPP's tasks leave the name to their tests."""
    tree = ast.parse(tests)
    # In MBPP, a word such as "power" is in the task by chance, and does not say that it is the function's name.
    unnamed = _free_names(tree) - {*re.findall(r"\w+(?=\()" if "test list" in cells else r"\w+", task)}
    for statement in tree.body:
        for node in ast.walk(statement) if isinstance(statement, ast.Assert) else ():
            if isinstance(node, ast.Call) and isinstance(node.func, ast.Name) and node.func.id in unnamed:
                return clip(ast.unparse(node), 300)
    return None


def _failing_code(tests: str) -> str:
    """Code that defines all that the tests ask for, and fails whenever it is called."""
    tree = ast.parse(tests)
    imports = [node for node in ast.walk(tree) if isinstance(node, ast.ImportFrom) and node.module == "solution"]
    names = _free_names(tree) | {each.name for node in imports for each in node.names if each.name != "*"}
    return "".join(f"def {name}(*_, **__): assert False\n" for name in sorted(names))


def _lines(value: object) -> str:
    if isinstance(value, list):
        return "\n".join(map(_lines, value))
    return value if isinstance(value, str) else legible(value)


def _stub_in(text: str) -> ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef | None:
    """The last definition of some code, if it has no body yet."""
    try:
        indent = re.findall(r"(?m)^([ \t]*)(?:async )?def ", text)[-1]
        last = ast.parse(f"{text}\n{indent}    pass" if text.rstrip().endswith(":") else text).body[-1]
    except (IndexError, SyntaxError, ValueError, RecursionError, MemoryError):
        return None
    empty = (*_DEFINITIONS, ast.Pass, ast.Import, ast.ImportFrom, ast.Expr)
    is_empty = all(
        isinstance(node, empty) and isinstance(getattr(node, "value", ast.Constant(0)), ast.Constant)
        for node in ast.walk(last)
        if isinstance(node, ast.stmt)
    )
    return last if isinstance(last, _DEFINITIONS) and is_empty else None


def _reachable(tree: ast.Module) -> Iterator[ast.AST]:
    """The nodes at the top level, in what pytest collects, and in the definitions that those name."""
    unused = {node.name: node for node in tree.body if isinstance(node, _DEFINITIONS) and not _is_collected(node)}
    waiting = [node for node in tree.body if node not in unused.values()]
    while waiting:
        for node in ast.walk(waiting.pop()):
            yield node
            if isinstance(node, ast.Name) and node.id in unused:
                waiting.append(unused.pop(node.id))


def _is_collected(node: ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef) -> bool:
    if isinstance(node, ast.ClassDef):
        return node.name.startswith("Test") or any("Test" in ast.unparse(base) for base in node.bases)
    return node.name.startswith("test")


def _is_a_check(node: ast.AST) -> bool:
    name = getattr(node.func, "attr", getattr(node.func, "id", "")) if isinstance(node, ast.Call) else ""
    return isinstance(node, ast.Assert | ast.Raise) or bool(_CHECKING_CALL.fullmatch(name))


def _free_names(tree: ast.Module) -> set[str]:
    """The names that the tests use and leave to the reply to define."""
    used, bound = set[str](), {*dir(builtins)}
    for node in ast.walk(tree):
        if isinstance(node, _DEFINITIONS):
            bound.add(node.name)
        elif isinstance(node, ast.alias):
            bound.add(node.asname or node.name)
        elif isinstance(node, ast.Name):
            (used if isinstance(node.ctx, ast.Load) else bound).add(node.id)
    return used - bound


class CodeScorer:
    def __init__(self, seconds: float) -> None:
        guest = files(__package__).joinpath("code_tests_guest.py").read_text()
        self._run = SandboxedFunction(guest, LocalSandbox(seconds, preload=["pytest"]))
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
        for code in [""] if runs_in(tests) else ["", _failing_code(tests)]:
            why, missing = self._test(code, tests, starter)
            if why is None:
                raise BadInput(f"the tests {clip(tests, 80)!r} pass with no working code, so any reply would win")
            if missing:
                raise BadInput(
                    f"the tests {clip(tests, 80)!r} need the module {missing}, which the sandbox lacks. Install it; "
                    "or if it stands for the reply, call it `solution`"
                )

    def _test(self, code: str, tests: str, starter: str) -> tuple[str | None, str | None]:
        """Run the tests. Returns why they failed, and the module that could not be imported, or None for either."""
        # The reply could write a forged result to the sandbox's pipe. Only the test runner's result has this token.
        token = secrets.token_hex()
        inputs: dict[str, Any] = {"programs": _programs_of(code, starter), "token": token}
        inputs |= {"runs": runs} if (runs := runs_in(tests)) else {"tests": tests}
        try:
            result: Any = self._run(inputs)
        except SandboxFault as fault:
            why = f"It {fault}."
        else:
            if isinstance(result, dict) and result.get("token") == token:
                return result["why"], result["missing"]
            why = "It did not let the tests finish."
        self._run.discard_worker()  # Its pipe may hold more output, which would be read as the next reply's result.
        return why, None
