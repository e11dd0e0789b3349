"""Which keys a fold or a job is about."""

from collections.abc import Iterable
from datetime import datetime, timedelta
from typing import TypedDict

from ebb.objects import Term, aware, terms
from ebb.v1 import aae_fold_pb2 as fold


class Filter(TypedDict, total=False):
    """A key matches if it meets all that is given."""

    key_prefix: str
    start_key: str
    end_key: str
    keys: Iterable[str]
    modified_from: datetime
    modified_before: datetime
    older_than: timedelta
    index: tuple[str, Term | Iterable[Term]]


def filter_message(bucket_type: str, bucket: str, given: Filter) -> fold.Filter:
    for name, value in given.items():
        if name not in Filter.__optional_keys__:
            raise TypeError(f"{name} is not a filter")
        # Left out, it would widen an erase.
        if value is None:
            raise TypeError(f"{name} is None")
    since, before = given.get("modified_from"), given.get("modified_before")
    message = fold.Filter(
        bucket_type=bucket_type,
        bucket=bucket,
        key_prefix=given.get("key_prefix"),
        start_key=given.get("start_key"),
        end_key=given.get("end_key"),
        modified_from=since and aware(since),
        modified_before=before and aware(before),
        older_than=given.get("older_than"),
    )
    if "keys" in given:
        message.key_list.CopyFrom(fold.KeyList(any_of=several(given["keys"])))
    if "index" in given:
        message.index.name, listed = given["index"][0], terms(given["index"][1])
        if len(listed) == 1:
            message.index.equals.CopyFrom(listed[0])
        else:
            message.index.any_of.extend(listed)
    return message


def several(keys: Iterable[str]) -> Iterable[str]:
    if isinstance(keys, str):
        raise TypeError("give a list of keys, and not one string")
    return keys
