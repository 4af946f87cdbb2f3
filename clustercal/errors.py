"""The errors that users can cure, and how they are told."""

import difflib
import logging
import sys
import time
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

Choice = TypeVar("Choice")

# Cautions and news of long work go here, so that a user can silence or record them all at once.
log = logging.getLogger("clustercal")


class InputError(Exception):
    """Bad input. The message says what was found, where, and what to do."""


def suggest(name: str, known: Iterable[str]) -> str:
    """Return a sentence that offers the known name nearest to `name`, or else lists them all."""
    names = sorted(known)
    if near := difflib.get_close_matches(name, names, n=1):
        return f"Did you mean {near[0]}?"
    return f"Choose from: {', '.join(names)}." if names else "Remove it."


def choose(table: Mapping[str, Choice], name: str, setting: str) -> Choice:
    """Return the entry of a table that a setting names, in any letter case."""
    if name.lower() not in table:
        raise InputError(f"{setting} = {name} is unknown. {suggest(name.lower(), table)}")
    return table[name.lower()]


def require(rules: Mapping[str, object]) -> None:
    """Refuse the first rule that does not hold. Each is keyed by its message."""
    for message, holds in rules.items():
        if not holds:
            raise InputError(message)


def abort_job(comm: Any, message: str) -> None:
    """Print an error and end every rank of an mpi4py communicator, which would wait for ever."""
    # Most errors strike every rank; this lets the first report and abort before the others.
    time.sleep(5 if comm.rank else 0)
    sys.stdout.flush()
    print(message, file=sys.stderr, flush=True)
    time.sleep(0.2)  # The launcher discards output that it has not yet passed on.
    comm.Abort(1)
