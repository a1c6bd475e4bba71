"""Checks on the text that an author adds to a harness: it must not memorise cases, or reveal private ones."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from trinity.core.data import leaves
from trinity.harness.module import Module
from trinity.ledger.records.episodes import Episode

#: A few cases may be quoted as examples. A phrase of this many words that only one case has identifies it.
_MOST_QUOTED, _PHRASE_WORDS, _LEAST_WORDS = 3, 6, 3
#: An e-mail address, or a number of six or more digits, such as that of a card, an account or a telephone.
_IDENTIFIER = re.compile(r"(?<![\w.+-])[\w.+-]+@[\w-]+(?:\.[\w-]+)+|\d(?:[ -]?\d){5,}")
_DATE = re.compile(r"\d{4}-\d\d-\d\d\b(?!-)")


def texts_of(module: Module) -> list[str]:
    """Return all the text that an author wrote in a module, which an export would hold."""
    return [module.prompt, module.source, module.description, *map(str, leaves(module.parameters))]


def memorised(added: Sequence[str], had: Sequence[str], episodes: Sequence[Episode]) -> str | None:
    """Return an objection if the `added` texts quote too many cases. Text that the harness `had` does not count."""
    if (quoted := _quoted(added, had, episodes)) <= _MOST_QUOTED:
        return None
    return f"it quotes {quoted} practice cases, which no other case will match; state the rule, or search `examples`"


def disclosed(added: Sequence[str], had: Sequence[str], episodes: Sequence[Episode]) -> str | None:
    """Return an objection if the `added` texts reveal anything of `episodes`, which are those of private tasks."""
    if _quoted(added, had, episodes) or _identifiers(added) & _personal(episodes) - _identifiers(had):
        return (
            "it quotes a private case, by its words, an address or a long number; state the rule, or invent an example"
        )
    return None


def _quoted(added: Sequence[str], had: Sequence[str], episodes: Sequence[Episode]) -> int:
    """Count the cases that `added` quotes by a phrase which no other case has."""
    new, old = (_spaced(" ".join(texts)) for texts in (added, had))
    if len(new.split()) < _LEAST_WORDS:
        return 0
    phrases = {each.case.id: _phrases(each) for each in episodes if each.steps}
    spread = Counter(phrase for own in phrases.values() for phrase in own)
    return sum(any(spread[each] == 1 and each in new and each not in old for each in own) for own in phrases.values())


def _phrases(episode: Episode) -> set[str]:
    """Return the runs of words in each line of the first observation. A short line is a single run."""
    text = episode.steps[0].observation.text
    lines = [words for line in text.splitlines() if len(words := _spaced(line).split()) >= _LEAST_WORDS]
    starts = ((words, at) for words in lines for at in range(max(len(words) - _PHRASE_WORDS, 0) + 1))
    return {f" {' '.join(words[at : at + _PHRASE_WORDS])} " for words, at in starts}


def _personal(episodes: Sequence[Episode]) -> set[str]:
    """Return the identifiers in the cases and episodes. One in most episodes, such as a help line, is not personal."""
    seen: dict[str, set[str]] = defaultdict(set)
    for episode in episodes:
        texts = (text for step in episode.steps for text in (step.observation.text, step.system, step.feedback) if text)
        seen[episode.case.id] |= _identifiers(texts)
    spread = Counter(found for own in seen.values() for found in own)
    in_cases = _identifiers(str(value) for each in episodes for value in leaves(each.case.instance))
    return in_cases | {found for found, count in spread.items() if count <= max(len(seen) // 2, 1)}


def _identifiers(texts: Iterable[str]) -> set[str]:
    """Return the addresses and long numbers in the texts, without spaces and dashes. Dates are left out."""
    found = (each for text in texts for each in _IDENTIFIER.findall(text.casefold()))
    return {re.sub("[ -]", "", each) for each in found if not _DATE.match(each)}


def _spaced(text: str) -> str:
    """Return the words in lower case with spaces around them, so that a substring can only match whole words."""
    words = re.findall(r"\w+", text.casefold())
    return f" {' '.join(words)} "
