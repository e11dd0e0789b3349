"""Each operation is a generator of steps, which is run blocking or under asyncio."""

from collections.abc import Generator
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from google.protobuf.descriptor import MethodDescriptor
from google.protobuf.message import Message

from ebb.errors import Error

T = TypeVar("T")


@dataclass(frozen=True)
class Send:
    """Is answered with the response, or with a stream for `Receive`."""

    address: str
    method: MethodDescriptor
    request: Message
    seconds: float


@dataclass(frozen=True)
class Receive:
    """Is answered with a stream's next message."""

    stream: Any


@dataclass(frozen=True)
class Pause:
    seconds: float


@dataclass(frozen=True)
class Emit(Generic[T]):
    """Hands an item to the caller's loop."""

    item: T


Step = Send | Receive | Pause
Steps = Generator[Step, Any, T]
Listing = Generator[Step | Emit[T], Any, None]


def emitted(steps: Steps[T]) -> Listing[T]:
    result = yield from steps
    yield Emit(result)


def advance(steps: Listing[T], answer: object) -> Step | Emit[T] | None:
    """The next step, given what became of the last."""
    try:
        return steps.throw(answer) if isinstance(answer, Error) else steps.send(answer)
    except StopIteration:
        return None
