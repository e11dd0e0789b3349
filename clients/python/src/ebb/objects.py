"""Values, as a bucket takes and gives them."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from typing import Any, Generic, TypedDict, TypeVar

from ebb._marks import MARKS
from ebb.v1 import key_value_pb2 as kv

T = TypeVar("T")
Term = str | int


@dataclass(frozen=True)
class Codec(Generic[T]):
    """How a bucket's values become bytes."""

    encode: Callable[[T], bytes]
    decode: Callable[[bytes], T]
    content_type: str = ""


BYTES: Codec[bytes] = Codec(lambda value: value, lambda value: value)
TEXT: Codec[str] = Codec(str.encode, bytes.decode, "text/plain; charset=utf-8")
JSON: Codec[Any] = Codec(
    lambda value: json.dumps(value, allow_nan=False).encode(),
    json.loads,
    "application/json",
)


class Details(TypedDict, total=False):
    """What is stored with a value."""

    indexes: Mapping[str, Term | Iterable[Term]]
    metadata: Mapping[str, str]
    content_type: str
    ttl: timedelta
    expires_at: datetime


@dataclass(frozen=True)
class Object(Generic[T]):
    """A live key. Where it has siblings, all but the value is of the latest."""

    key: str
    value: T
    metadata: Mapping[str, str]
    indexes: Mapping[str, Sequence[Term]]
    content_type: str
    last_modified: datetime
    expires_at: datetime | None
    #: The cluster's answer, with the siblings and the context.
    response: kv.GetResponse = field(repr=False)

    @classmethod
    def of(cls, key: str, value: T, response: kv.GetResponse) -> "Object[T]":
        latest = response.siblings[-1]
        expires = latest.HasField("expires_at")
        return cls(
            key,
            value,
            {name: text for name, text in latest.metadata.items() if name != MARKS},
            indexes_of([latest]),
            latest.content_type,
            latest.last_modified.ToDatetime(UTC),
            latest.expires_at.ToDatetime(UTC) if expires else None,
            response,
        )


def indexes_of(siblings: Iterable[kv.Sibling]) -> dict[str, list[Term]]:
    indexes: dict[str, dict[Term, None]] = {}
    for entry in (entry for sibling in siblings for entry in sibling.indexes):
        term = entry.term.text if entry.term.HasField("text") else entry.term.number
        indexes.setdefault(entry.name, {})[term] = None
    return {name: list(terms) for name, terms in indexes.items()}


def term(value: Term) -> kv.Term:
    if isinstance(value, str):
        return kv.Term(text=value)
    if isinstance(value, int):
        return kv.Term(number=value)
    raise TypeError(f"a term is a str or an int, and not {value!r}")


def terms(values: Term | Iterable[Term]) -> list[kv.Term]:
    if isinstance(values, Iterable) and not isinstance(values, str | bytes):
        return [term(value) for value in values]
    return [term(values)]  # type: ignore[arg-type]


def aware(moment: datetime) -> datetime:
    if moment.tzinfo is None:
        raise ValueError(f"{moment} has no time zone")
    return moment


def put_request(value: bytes, details: Details) -> kv.PutRequest:
    if unknown := details.keys() - Details.__optional_keys__:
        raise TypeError(f"unknown arguments: {', '.join(sorted(unknown))}")
    if not isinstance(value, bytes):
        raise TypeError(
            f"the value is a {type(value).__name__}; give bytes, or open the bucket "
            "with codec=ebb.TEXT or codec=ebb.JSON"
        )
    expires_at = details.get("expires_at")
    return kv.PutRequest(
        value=value,
        content_type=details.get("content_type"),
        metadata=details.get("metadata"),
        indexes=[
            kv.IndexEntry(name=name, term=term)
            for name, values in details.get("indexes", {}).items()
            for term in terms(values)
        ],
        ttl=details.get("ttl"),
        expires_at=expires_at and aware(expires_at),
    )
