"""Detects typos, and suggests the word that was meant."""

import re
import unicodedata
from collections.abc import Iterable
from difflib import SequenceMatcher, get_close_matches


def near_miss(word: str, known: Iterable[str]) -> str | None:
    """The known word that differs only in case, separators or a letter or two, if any does."""
    by_letters = {_letters(candidate): candidate for candidate in known}
    letters = _letters(word)
    for candidate in get_close_matches(letters, by_letters, cutoff=0.6):
        changes = SequenceMatcher(None, letters, candidate).get_opcodes()
        edits = sum(max(b - a, d - c) for tag, a, b, c, d in changes if tag != "equal")
        swapped = edits == 2 and sorted(letters) == sorted(candidate)
        if swapped or edits <= (2 if len(candidate) > 7 else 1):
            return by_letters[candidate]
    return None


def closest(word: str, known: Iterable[str]) -> str | None:
    """Returns a looser guess than `near_miss`, for a word that is already known to be wrong."""
    by_letters = {_letters(candidate): candidate for candidate in known}
    matches = get_close_matches(_letters(word), by_letters, n=1, cutoff=0.6)
    return by_letters[matches[0]] if matches else None


def _letters(word: str) -> str:
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", word[:100]).casefold())
