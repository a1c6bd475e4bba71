"""Advice for someone who has forms and no terminal. The rest of Trinity writes its messages for the command line."""

import re
import shlex

#: For each command that has a form: the fields that its arguments fill, in order.
_ARGUMENTS = {
    **dict.fromkeys(("run", "discover", "explore", "analyse", "train", "route"), ("project",)),
    "evaluate": ("export", "project"),
    "metrics": ("run",),
}
_FIELDS = {"--out": "out", "--from": "source", "--plan": "plan", "--cohort": "cohort"}
_PLACEHOLDERS = {"PROJECT": "", "RUN": "this run's folder", "NEW": "a new folder"}

#: A command stands in backticks, or runs from a colon to the end of its line.
_COMMAND = re.compile(r"`trinity (?P<quoted>[^`\n]+)`|(?<=: )trinity (?P<bare>[a-z]+ [^`\n]+?)(?=\.?$)", re.MULTILINE)
_PHRASES = {
    r"\bRun the same command\b": "Launch the same form",
    r"\brun the same command\b": "launch the same form",
    r"\bRun (?=the `\w+` form)": "Launch ",
    r"\brun (?=the `\w+` form)": "launch ",
    r"(?<=[.!?] )the(?= `\w+` form)": "The",
    r"\b(another|for|that|or) --out\b": r"\1 `out`",
    r"\bby --finish\b": "by `finish`",
    r"another trinity process\. Wait for it to end\.": (
        "another launch or command. Wait for it to end, or choose Cancel on its page, and then launch again."
    ),
}


def for_forms(message: str) -> str:
    """Reword a message's commands and flags as forms and fields. A command with no form is said to need a terminal."""
    message = _COMMAND.sub(lambda found: _as_form(found["quoted"] or found["bare"]), message)
    for pattern, replacement in _PHRASES.items():
        message = re.sub(pattern, replacement, message)
    return message


def _as_form(command: str) -> str:
    try:
        name, *words = shlex.split(command)
        settings = _settings(name, words)
    except (ValueError, LookupError):
        return f"`trinity {command}` (in a terminal)"
    return f"the `{name}` form" + (f" ({', '.join(settings)})" if settings else "")


def _settings(name: str, words: list[str]) -> list[str]:
    """Say how to fill in the form. Raises LookupError if it lacks a field for any of the command's words."""
    arguments, settings = [*_ARGUMENTS[name]], []
    while words:
        word = words.pop(0)
        if (name, word) == ("run", "--finish"):
            settings.append("with `finish` on")
            continue
        field, value = (_FIELDS[word], words.pop(0)) if word.startswith("-") else (arguments.pop(0), word)
        # A word in lower case after `discover` is one of its subcommands.
        if name == "discover" and field == "project" and value != "PROJECT":
            raise LookupError(value)
        if value := _PLACEHOLDERS.get(value, value):
            settings.append(f"`{field}`: {value}")
    return settings
