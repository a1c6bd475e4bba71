"""Rendering prompt templates. Each is in a folder `prompts/` beside the code that uses it."""

from functools import cache
from typing import TYPE_CHECKING

from trinity.core.data import legible

if TYPE_CHECKING:
    import jinja2


@cache
def _templates(package: str) -> "jinja2.Environment":
    from jinja2 import Environment, PackageLoader, StrictUndefined  # A driver's worker seldom needs it.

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
