"""How a conditional write that got no answer is recognised later.

A value's metadata has a digest of the last value that was written blindly, and then
the mark of each later writer's latest write, oldest first. A writer is in one call at
a time, so only a blind write or a full list takes a call's mark out.
"""

import hashlib
import os
import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from ebb.v1.key_value_pb2 import Sibling

MARKS = "ebb-writes"
MOST = 64

_idle_writers: list[str] = []
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_idle_writers.clear)


@contextmanager
def writer() -> Iterator[str]:
    try:
        name = _idle_writers.pop()
    except IndexError:
        name = secrets.token_urlsafe(6)
    try:
        yield name
    finally:
        _idle_writers.append(name)


def new_mark(writer: str) -> str:
    return f"{writer}.{secrets.token_urlsafe(6)}"


@dataclass(frozen=True)
class Marks:
    origin: str
    all: Sequence[str] = ()

    @classmethod
    def of(cls, siblings: Sequence[Sibling]) -> "Marks":
        lists = [sibling.metadata.get(MARKS, "").split() for sibling in siblings]
        origin = lists[-1][:1] or [hashlib.sha256(siblings[-1].value).hexdigest()[:12]]
        marks = dict.fromkeys(mark for words in lists for mark in words[1:])
        return cls(origin[0], list(marks))

    def and_also(self, mark: str) -> str:
        writer = mark.partition(".")[0]
        others = [it for it in self.all if it.partition(".")[0] != writer]
        return " ".join([self.origin, *[*others, mark][-MOST:]])

    def may_have_lost_one_after(self, before: "Marks") -> bool:
        is_overrun = len(self.all) >= MOST and set(self.all).isdisjoint(before.all)
        return self.origin != before.origin or is_overrun
