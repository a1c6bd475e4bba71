"""Messages for the user, whose advice each front end words for itself.

The same error may be read in a terminal, in Python, in the Prefect UI or on the page, and what the reader can do about
it differs. So a message is a sequence of parts. Strings are shown as they are, which keeps a user's or a model's text
from ever being read as advice. The other parts are advice, which a wording puts into words:

    raise BadInput(f"{folder} is taken. Choose another ", OptionName("out"), ".")

This module uses only the standard library, so that `trinity --help` stays quick.
"""

import re
import shlex
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from typing import Literal, TypeAlias

#: What a reader may or may not have at hand: the run's folder, a project file, or the Prefect UI.
Resource = Literal["folder", "project", "ui"]


@dataclass(frozen=True)
class Placeholder:
    """An argument that the reader has to fill in."""

    name: str
    #: What to tell someone who fills in a form. Empty if the field's name says it all.
    meaning: str = ""

    def __str__(self) -> str:
        return self.name


PROJECT = Placeholder("PROJECT")
THIS_RUN = Placeholder("RUN", "this run's folder")
NEW_FOLDER = Placeholder("NEW", "a new folder")


@dataclass(frozen=True, init=False)
class Command:
    """A command of Trinity's, such as `Command("run", PROJECT, out=folder, finish=True)`."""

    command: str
    arguments: tuple[Placeholder | Path | str, ...]
    #: True stands for a flag that takes no value.
    options: dict[str, Placeholder | Path | str | bool]

    def __init__(
        self, command: str, *arguments: Placeholder | Path | str, **options: Placeholder | Path | str | bool
    ) -> None:
        vars(self).update(command=command, arguments=arguments, options=options)

    @property
    def line(self) -> str:
        """As it is typed in a shell."""
        words = ["trinity", *self.command.split(), *map(str, self.arguments)]
        for name, value in self.options.items():
            words += [_flag(name)] if value is True else [_flag(name), str(value)]
        return shlex.join(words)


@dataclass(frozen=True)
class OptionName:
    """The name of an option, as Python and the forms spell it."""

    option: str


@dataclass(frozen=True)
class Again:
    """The advice to repeat the command, call or launch that has just ended."""

    again: Literal[True]


AGAIN = Again(True)


@dataclass(frozen=True, init=False)
class Detail:
    """Parts that help only a reader who has `needs` at hand. Any other reader gets `otherwise`."""

    needs: Resource
    parts: "tuple[str | Command | OptionName | Again, ...]"
    otherwise: str

    def __init__(self, needs: Resource, *parts: "str | Command | OptionName | Again", otherwise: str = "") -> None:
        vars(self).update(needs=needs, parts=parts, otherwise=otherwise)


@dataclass(frozen=True)
class PageSection:
    """The section of the page that says more. Only the page shows it, as a link."""

    section: str


NoticePart: TypeAlias = str | Command | OptionName | Again | Detail | PageSection


@dataclass(frozen=True, init=False)
class Notice:
    """An error, a warning or a line of progress. `str` words it for a terminal."""

    parts: tuple[NoticePart, ...]

    def __init__(self, *parts: "NoticePart | Notice") -> None:
        flat = (each for part in parts for each in (part.parts if isinstance(part, Notice) else [part]))
        vars(self).update(parts=tuple(flat))

    def __str__(self) -> str:
        return TerminalWording().of(self)

    @property
    def before_advice(self) -> str:
        """Its sentences up to the first that holds advice. They are true for every reader."""
        plain = [*takewhile(lambda part: isinstance(part, str), self.parts)]
        found = re.match(r"(?s).*\.(?=\s)", "".join(map(str, plain)))
        return found[0] if found and len(plain) < len(self.parts) else str(self)


class TerminalWording:
    """Words advice for a terminal. Each other front end overrides what differs for its readers."""

    at_hand: tuple[Resource, ...] = ("folder", "project")
    again = "run the same command"

    def command(self, command: Command) -> str:
        return f"`{command.line}`"

    def option(self, name: str) -> str:
        return _flag(name)

    def of(self, *parts: NoticePart | Notice) -> str:
        """Put a whole message into words."""
        text = ""
        for part in Notice(*parts).parts:
            words = self._words(part)
            starts_sentence = isinstance(part, Command | Again) and (not text or text.endswith((". ", "\n")))
            text += words[0].upper() + words[1:] if starts_sentence else words
        return text

    def _words(self, part: NoticePart) -> str:
        match part:
            case Command():
                return self.command(part)
            case OptionName():
                return self.option(part.option)
            case Again():
                return self.again
            case Detail():
                return self.of(*part.parts) if part.needs in self.at_hand else part.otherwise
            case PageSection():
                return ""
            case _:
                return part


class PythonWording(TerminalWording):
    """Words advice for a caller of `trinity.optimize`, who has no project file."""

    at_hand: tuple[Resource, ...] = ("folder",)
    again = "make the same call"

    def command(self, command: Command) -> str:
        return f"{super().command(command)} (in a terminal)"

    def option(self, name: str) -> str:
        return f"`{name}`"


def _flag(option: str) -> str:
    # Python cannot name an argument `from`.
    return "--from" if option == "source" else f"--{option.replace('_', '-')}"
