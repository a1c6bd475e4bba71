"""What runs around a module that uses `ask`, `examples` or `fitted`, in the sandbox. It imports nothing of Trinity's.

The sandbox cannot call out. So the module is stopped at its first call that has no answer yet, and the host runs it
again from the start with one more answer.
"""

import base64
import pickle
from typing import Any


class _Unanswered(BaseException):
    pass


def run(inputs: dict[str, Any], carry: Any) -> tuple[Any, Any]:
    source, answers = inputs.pop("(source)"), inputs.pop("(answers)")
    waiting: list[Any] = []

    def call(name: str, **arguments: Any) -> Any:
        if answers:
            return answers.pop(0)
        waiting.append([name, arguments])
        raise _Unanswered

    def ask(
        prompt: Any = "", schema: Any = None, max_tokens: int | None = None, fresh: bool = False, system: str = ""
    ) -> Any:
        return call("ask", prompt=prompt, reply_schema=schema, max_tokens=max_tokens, fresh=fresh, system=system)

    def examples(text: str, most: int = 5) -> Any:
        return call("examples", text=text, most=most)

    inputs |= {function.__name__: function for function in (ask, examples) if function.__name__ in inputs}
    if "fitted" in inputs:
        inputs["fitted"] = pickle.loads(base64.b64decode(inputs["fitted"]))
    module: dict[str, Any] = {"__name__": "module"}
    try:
        exec(compile(source, "module", "exec"), module)
        result = module["run"](inputs, carry)
    except _Unanswered:
        pass
    if waiting:
        return {"call": waiting[0]}, None
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise TypeError("run must return a pair: the output and the carry")
    return {"output": result[0]}, result[1]
