"""Facts that decide a tensor's rank, which a program must know though only a run can tell them.

The importer guesses each, and the run checks it. After a wrong guess the run is repeated with a
program that was compiled with the opposite one.
"""

import hashlib
import re

_WRONG = re.compile(r"\(guess (\w{8})\)")


def tag(subject: str) -> str:
    return hashlib.sha256(subject.encode()).hexdigest()[:8]


def complaint(tag: str) -> str:
    return f"its result has another rank than the program was compiled for (guess {tag})"


def found_wrong(error: Exception | str) -> str | None:
    """The tag in a run's error. Its text is all that comes back from a remote device."""
    found = _WRONG.search(str(error))
    return found[1] if found else None
