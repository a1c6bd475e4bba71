"""Calls a coded world's functions. It is sent into the sandbox as text, and can import only the sandbox's guest."""

import base64
import contextlib
import io
import sys
from types import ModuleType
from typing import Any

from trinity.sandbox.guest import describe_error, without_addresses

_FUNCTIONS = ("reset", "step", "routes")


class _QuestionAsked(BaseException):
    """The sandbox cannot call out, so the host answers the question and runs the call again."""


def run(inputs: dict[str, Any], carry: Any) -> tuple[Any, Any]:
    """The carry is the episode's state."""
    if inputs["call"] == "trial":
        return _trial(inputs["source"], inputs["script"]), None
    if inputs.get("live"):
        return _call_live(inputs), None
    answers = [*inputs.get("answers", ())]

    def ask(prompt: str, system: str = "", schema: Any = None) -> Any:
        if not answers:
            raise _QuestionAsked(
                {"messages": [{"role": "user", "content": prompt}], "system": system, "reply_schema": schema}
            )
        return answers.pop(0)

    try:
        return _call({"__name__": "world", "ask": ask}, inputs, carry)
    except _QuestionAsked as question:
        return {"asks": question.args[0]}, None


def _call_live(inputs: dict[str, Any]) -> Any:
    """Keep the world and its state in a module, which lasts as long as the cell. No call is repeated, so none asks."""
    if pygame := sys.modules.get("pygame"):
        pygame.time.Clock = lambda: None  # Gymnasium makes one whenever it draws, and a real one needs a thread.
    world = vars(sys.modules.setdefault("world", ModuleType("world")))
    output, world["__state__"] = _call(world, inputs, world.get("__state__"))
    return output


def _call(world: dict[str, Any], inputs: dict[str, Any], state: Any) -> tuple[Any, Any]:
    try:
        if "reset" not in world:
            exec(compile(inputs["source"], "world", "exec"), world)
        if missing := [name for name in _FUNCTIONS if not callable(world.get(name))]:
            return {"raised": f"the source defines no function {missing[0]}"}, None
        arguments = [state, inputs["action"]] if inputs["call"] == "step" else [inputs["seed"]]
        result = world[inputs["call"]](inputs["settings"], *arguments)
    except Exception as error:
        return {"raised": _describe(error)}, None
    if not isinstance(result, dict):
        return {"result": None}, None
    result = {name: _as_json(name, value) for name, value in result.items()}
    return {"result": result}, result.pop("state", state)


def _as_json(name: str, value: Any) -> Any:
    if name == "images" and isinstance(value, list | tuple):
        return [_png(image) for image in value]
    # JSON has no NaN. As text it reaches the host, which can then name the field.
    return repr(value) if isinstance(value, float) and value - value != 0 else value


def _png(image: Any) -> str | None:
    if hasattr(image, "dtype"):
        from PIL import Image  # It is slow to import, and most worlds have no images.

        image = Image.fromarray(image)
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
