"""Calls a coded world's functions. It is sent into the sandbox as text, and can import only the sandbox's guest."""

import base64
import contextlib
import io
from typing import Any

from trinity.sandbox.guest import describe_error, without_addresses

_FUNCTIONS = ("reset", "step", "routes")


class _QuestionAsked(BaseException):
    """The sandbox cannot call out, so the host answers the question and runs the call again."""


def run(inputs: dict[str, Any], carry: Any) -> tuple[Any, Any]:
    """The carry is the episode's state."""
    if inputs["call"] == "trial":
        return _trial(inputs["source"], inputs["script"]), None
    answers = [*inputs.get("answers", ())]

    def ask(prompt: str, system: str = "", schema: Any = None) -> Any:
        if not answers:
            raise _QuestionAsked(
                {"messages": [{"role": "user", "content": prompt}], "system": system, "reply_schema": schema}
            )
        return answers.pop(0)

    world: dict[str, Any] = {"__name__": "world", "ask": ask}
    try:
        exec(compile(inputs["source"], "world", "exec"), world)
        if missing := [name for name in _FUNCTIONS if not callable(world.get(name))]:
            return {"raised": f"the source defines no function {missing[0]}"}, None
        arguments = [carry, inputs["action"]] if inputs["call"] == "step" else [inputs["seed"]]
        result = world[inputs["call"]](inputs["settings"], *arguments)
    except _QuestionAsked as question:
        return {"asks": question.args[0]}, None
    except Exception as error:
        return {"raised": _describe(error)}, None
    if not isinstance(result, dict):
        return {"result": None}, None
    result = {name: _as_json(name, value) for name, value in result.items()}
    return {"result": result}, result.pop("state", carry)


def _as_json(name: str, value: Any) -> Any:
    if name == "images" and isinstance(value, list | tuple):
        return [_png(image) for image in value]
    # JSON has no NaN. As text it reaches the host, which can then name the field.
    return repr(value) if isinstance(value, float) and value - value != 0 else value


def _png(image: Any) -> str | None:
    if not hasattr(image, "save"):
        return None
    image.save(file := io.BytesIO(), "PNG")
    return base64.b64encode(file.getvalue()).decode()


def _trial(source: str, script: str) -> str:
    printed, world = io.StringIO(), {"__name__": "world", "ask": lambda *_, **__: "(No model was asked.)"}
    with contextlib.redirect_stdout(printed):
        try:
            exec(compile(source, "world", "exec"), world)
            exec(compile(script, "trial", "exec"), world)
        except Exception as error:
            print(_describe(error))
    return without_addresses(printed.getvalue()[:100_000])


def _describe(error: Exception) -> str:
    text, place = describe_error(error, "world", "trial")
    return f"{text} (line {place[0]}, in {place[1]})" if place else text
