"""Advice in the words of the Prefect UI, whose reader has forms and no terminal."""

from trinity.core.notices import Command, Placeholder, PythonWording, Resource

#: For each command that has a form: the fields that its arguments fill, and those that its options fill.
_FORMS = {
    "run": (("project",), ("out", "finish")),
    "discover": (("project",), ("out",)),
    "explore": (("project",), ("out", "source", "cohort")),
    "analyse": (("project",), ("out", "source")),
    "train": (("project",), ("out", "source")),
    "route": (("project",), ("out", "source", "plan")),
    "evaluate": (("export", "project"), ("out",)),
    "metrics": (("run",), ()),
}


class FormWording(PythonWording):
    at_hand: tuple[Resource, ...] = ("folder", "project", "ui")
    again = "launch the same form"

    def command(self, command: Command) -> str:
        """Name the form and how to fill it in. A command that no form can give is said to need a terminal."""
        arguments, options = _FORMS.get(command.command, ((), ()))
        if not arguments or not command.options.keys() <= {*options}:
            return super().command(command)
        settings = []
        for field, value in [*zip(arguments, command.arguments, strict=False), *command.options.items()]:
            if value is True:
                settings.append(f"with `{field}` on")
            elif text := value.meaning if isinstance(value, Placeholder) else str(value):
                settings.append(f"`{field}`: {text}")
        return f"the `{command.command}` form" + (f" ({', '.join(settings)})" if settings else "")


for_forms = FormWording().of
