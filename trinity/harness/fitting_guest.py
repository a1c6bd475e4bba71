"""What calls a module's `fit` in the sandbox, and then hands out the result. It imports nothing of Trinity's."""

import base64
import pickle
import sys
from typing import Any


def run(inputs: dict[str, Any], carry: Any) -> tuple[Any, Any]:
    if "source" not in inputs:
        return vars(sys).get("fitted", "")[inputs.get("start") : inputs.get("end")], None
    module: dict[str, Any] = {"__name__": "module"}
    exec(compile(inputs["source"], "module", "exec"), module)
    if "fit" not in module:
        raise TypeError('the input "fitted" needs a function fit(examples, parameters)')
    # Each call has a new namespace, so the result waits in the process.
    result = pickle.dumps(module["fit"](inputs["examples"], inputs["parameters"]))
    vars(sys)["fitted"] = text = base64.b64encode(result).decode()
    return len(text), None
