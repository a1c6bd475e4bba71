"""BFCL's `live_simple` cases, which users contributed, and its own checker. Both come from the package bfcl-eval."""

import functools
import importlib
import importlib.util
import json
import sys
from pathlib import Path
from types import SimpleNamespace

from trinity.core.data import legible
from trinity.core.errors import BadInput
from trinity.core.schemas import object_of

SCHEMA = object_of(name={"type": "string"}, arguments={"type": "object"})
_CATEGORY, _MODEL = "live_simple", "actor"
#: Among the accepted values of an argument, it says that the argument may be left out.
_OPTIONAL = ""


def cases():
    """Yield each case's text, an answer that wins it or None, and what the checker needs."""
    if (package := importlib.util.find_spec("bfcl_eval")) is None:
        raise BadInput("BFCL needs its package: pip install --no-deps bfcl-eval==2026.3.23")
    data, name = Path(package.origin).with_name("data"), f"BFCL_v4_{_CATEGORY}.json"
    accepted = {each["id"]: each["ground_truth"] for each in _records(data / "possible_answer" / name)}
    for case in _records(data / name):
        truth = {"functions": case["function"], "accepted": accepted[case["id"]]}
        turns = "\n".join(f"{turn['role'].capitalize()}: {turn['content'].strip()}" for turn in case["question"][0])
        [(function, arguments)] = truth["accepted"][0].items()
        answer = {"name": function, "arguments": _one_of(arguments, case["function"][0]["parameters"]["required"])}
        text = f"Function: {legible(case['function'][0])}\n\n{turns}"
        yield text, None if mistake(truth, answer) else answer, truth


def mistake(truth, call) -> str | None:
    check, python = _checker()
    calls = [{call["name"]: call["arguments"]}]
    try:
        verdict = check(truth["functions"], calls, truth["accepted"], python, _CATEGORY, _MODEL)
    except (AttributeError, KeyError, TypeError) as error:  # It trips over some values of the wrong shape.
        verdict = {"valid": False, "error": [f"The checker cannot read the call: {error}."]}
    if verdict["valid"]:
        return None
    return f'{legible(verdict["error"])} The accepted values, with "" for leaving one out: {legible(truth["accepted"])}'


def _records(file: Path) -> list[dict]:
    with file.open(encoding="utf-8") as lines:
        return [*map(json.loads, lines)]


def _one_of(accepted: dict, required=()) -> dict:
    """The first accepted value of each argument that may not be left out."""

    def plain(value):
        if isinstance(value, dict):
            return _one_of(value)
        return [*map(plain, value)] if isinstance(value, list) else value

    return {
        name: plain(values[0]) if isinstance(values, list) else values
        for name, values in accepted.items()
        if values and (name in required or not isinstance(values, list) or _OPTIONAL not in values)
    }


@functools.cache
def _checker():
    # The real table of models imports every vendor's SDK. The checker reads only whether names may hold dots.
    table = SimpleNamespace(MODEL_CONFIG_MAPPING={_MODEL: SimpleNamespace(underscore_to_dot=False)})
    sys.modules["bfcl_eval.constants.model_config"] = table
    module = importlib.import_module("bfcl_eval.eval_checker.ast_eval.ast_checker")
    return module.ast_checker, module.Language.PYTHON
