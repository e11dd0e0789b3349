"""Values, as a bucket takes and gives them."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from typing import Any, Generic, TypedDict, TypeVar

from ebb._marks import MARKS
from ebb.errors import InvalidArgument
from ebb.v1 import key_value_pb2 as kv

T = TypeVar("T")
Term = str | int

#: In the metadata of a value that was given `expires_at`. The cluster keeps only a TTL.
FIXED = "ebb-fixed-end"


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
            metadata_of([latest]),
            indexes_of([latest]),
            latest.content_type,
            latest.last_modified.ToDatetime(UTC),
            latest.expires_at.ToDatetime(UTC) if expires else None,
            response,
        )


def metadata_of(siblings: Iterable[kv.Sibling]) -> dict[str, str]:
    pairs = (pair for sibling in siblings for pair in sibling.metadata.items())
    return {name: text for name, text in pairs if name not in (MARKS, FIXED)}


def details_of(siblings: Sequence[kv.Sibling], given: Details) -> Details:
    """What an update keeps, but for what it is given."""
    latest = siblings[-1]
    kept = Details(
        indexes=indexes_of(siblings),
        metadata=metadata_of(siblings),
        content_type=latest.content_type,
    )
    if given.keys().isdisjoint({"ttl", "expires_at"}):
        if FIXED in latest.metadata and latest.HasField("expires_at"):
            kept["expires_at"] = latest.expires_at.ToDatetime(UTC)
        elif latest.HasField("ttl"):
            kept["ttl"] = latest.ttl.ToTimedelta()
    return kept | given


def check_stored(response: kv.PutResponse) -> None:
    if response.outcome != kv.PUT_OUTCOME_STORED:
        raise InvalidArgument("expires_at has passed; nothing was written")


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
        metadata={**details.get("metadata", {}), **({FIXED: ""} if expires_at else {})},
        indexes=[
            kv.IndexEntry(name=name, term=term)
            for name, values in details.get("indexes", {}).items()
            for term in terms(values)
        ],
        ttl=details.get("ttl"),
        expires_at=expires_at and aware(expires_at),
    )
