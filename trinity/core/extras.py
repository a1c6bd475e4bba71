"""The libraries that only some features need."""

from importlib.util import find_spec

from trinity.core.errors import BadInput

_EXTRAS = {
    "local": ("torch", "transformers", "llguidance"),
    "grpo": ("trl", "peft"),
    "dask": ("prefect_dask",),
    "math": ("math_verify",),
    "bedrock": ("boto3",),
    "vertex": ("google.auth",),
}


def require_extra(user: str, extra: str) -> None:
    if missing := [name for name in _EXTRAS[extra] if not (find_spec(name.partition(".")[0]) and find_spec(name))]:
        raise BadInput(
            f"{user} needs {', '.join(missing)}. Install Trinity with its `{extra}` extra: "
            f"in a checkout, pip install '.[{extra}]'."
        )
