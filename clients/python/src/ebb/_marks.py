"""How a conditional write that got no answer is recognised later.

A value's metadata has the mark of each recent writer's latest write, oldest first. A
writer is in one call at a time, so nothing but a full list takes a call's mark out.
"""

import os
import secrets
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from ebb.v1.key_value_pb2 import Sibling

MARKS = "ebb-writes"
MOST = 64

_idle_writers: list[str] = []
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_idle_writers.clear)


@contextmanager
def new_mark() -> Iterator[str]:
    try:
        writer = _idle_writers.pop()
    except IndexError:
        writer = secrets.token_urlsafe(6)
    try:
        yield f"{writer}.{secrets.token_urlsafe(6)}"
    finally:
        _idle_writers.append(writer)


def marks_of(siblings: Iterable[Sibling]) -> list[str]:
    lists = (sibling.metadata.get(MARKS, "").split() for sibling in siblings)
    return list(dict.fromkeys(mark for marks in lists for mark in marks))


def with_mark(marks: Sequence[str], mark: str) -> str:
    writer = mark.partition(".")[0]
    others = [it for it in marks if it.partition(".")[0] != writer]
    return " ".join([*others, mark][-MOST:])


def may_have_lost(now: Sequence[str], before: Sequence[str]) -> bool:
    """Whether a mark that was added to `before` may have been pushed out since."""
    return len(now) >= MOST and set(now).isdisjoint(before)
