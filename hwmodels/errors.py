"""The error for bad input. It lives in the lowest layer because chip files are input too."""

import difflib
from collections.abc import Iterable


class InputError(Exception):
    """A file, option or kernel is wrong or past a limit. The command line exits with 2."""


def suggest(word: str, known: Iterable[str]) -> str:
    """End a message about an unknown `word`: the nearest known one, or else what there is."""
    names = list(known)
    by_lower = {name.lower(): name for name in names}
    if close := difflib.get_close_matches(word.lower(), by_lower, n=1):
        return f"did you mean '{by_lower[close[0]]}'?"
    if not names:
        return "there are none"
    return "known: " + ", ".join(names[:24]) + (", ..." if len(names) > 24 else "")
