"""Prompt templates. Each lies in `prompts/` beside the code that uses it."""

from functools import cache

from jinja2 import Environment, PackageLoader, StrictUndefined

from trinity.core.data import legible


@cache
def _templates(package: str) -> Environment:
    templates = Environment(
        loader=PackageLoader(package, "prompts"),
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        auto_reload=False,
    )
    templates.globals = {}  # No prompt uses them, and each rendering would copy them.
    templates.filters["quoted"] = legible
    return templates


def render(package: str | None, template: str, /, **values: object) -> str:
    return render_unstripped(package, template, **values).strip()


def render_unstripped(package: str | None, template: str, /, **values: object) -> str:
    """Fill a template of the caller's `__package__`. Values stay text: they are never rendered themselves."""
    assert package is not None
    return _templates(package).get_template(f"{template}.jinja").render(values)
