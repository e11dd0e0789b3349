"""One call of a user's: its tries, and its deadline.

1. A gateway is asked for the time before its first use, and after it has failed.
2. A Put or a Delete is sent with `write_before`, a moment later by that clock.
3. After a passing failure the request goes to the next gateway, if that is safe.
   Where a write may have applied, the call first waits until every clock is past
   its `write_before`.

Invariant: once a call has succeeded, none of its tries can undo a later write.
"""

import random
import secrets
import time
from collections.abc import Sequence
from typing import Any, TypeVar

from google.protobuf.message import Message

from ebb import errors
from ebb._gateways import Clock, Gateway, Gateways
from ebb._methods import is_harmless, method_of
from ebb._steps import Pause, Send, Steps
from ebb.v1 import key_value_pb2 as kv

M = TypeVar("M", bound=Message)
Write = kv.PutRequest | kv.DeleteRequest

PROBE = 1.0
WRITE_WINDOW = 2.0
PAUSE_MIN, PAUSE_MAX = 0.005, 0.5

_OF_THE_GATEWAY = (
    errors.Unreachable,
    errors.NoAnswer,
    errors.DeadlineExceeded,
    errors.ClockSkew,
    errors.NotReady,
)


def is_passing(error: errors.Error) -> bool:
    kinds = errors.Unavailable | errors.Aborted | errors.Overloaded
    return isinstance(error, kinds) and not isinstance(error, errors.Modified)


def is_unsure(error: errors.Error) -> bool:
    """Whether a change that failed this way may have been made."""
    text = str(error)
    if isinstance(error, errors.Unreachable) or text.endswith("nothing was written"):
        return False
    kinds = errors.Unavailable | errors.Internal
    return isinstance(error, kinds) or text.endswith("may have applied")


def _writes_of(request: Message) -> Sequence[Write]:
    if isinstance(request, kv.BatchPutRequest | kv.BatchDeleteRequest):
        return list(request.requests)
    return [request] if isinstance(request, Write) else []


class Call:
    def __init__(self, gateways: Gateways, seconds: float) -> None:
        self.gateways = gateways
        self.deadline = time.monotonic() + seconds
        self.window = min(WRITE_WINDOW, seconds / 4)
        self.longest_pause = PAUSE_MIN
        #: When the latest try of a write can no longer take effect.
        self.settled_at = 0.0
        self.may_have_applied = False

    def left(self) -> float:
        return max(self.deadline - time.monotonic(), 0)

    def ask(self, request: Message, response: type[M]) -> Steps[M]:
        answer: M = yield from self.run(request)
        if not isinstance(answer, response):
            raise TypeError(f"the call has answered with a {type(answer).__name__}")
        return answer

    def run(self, original: Message) -> Steps[Any]:
        request: Any = type(original)()
        request.CopyFrom(original)
        method, writes = method_of(request), _writes_of(request)
        has_id = "request_id" in request.DESCRIPTOR.fields_by_name
        if has_id and not request.request_id:
            request.request_id = secrets.token_hex(16)
        while True:
            if not self.left():
                raise self.failure(errors.DeadlineExceeded("the timeout has passed"))
            gateway, clock = yield from self._gateway()
            for write in writes:
                write.write_before.FromNanoseconds(clock.nanoseconds_in(self.window))
            self.settled_at = time.monotonic() + self.window + 2 * clock.max_offset()
            try:
                return (yield Send(gateway.address, method, request, self.left()))
            except errors.Error as error:
                # A write is late, too, by a reading from before this machine slept.
                if isinstance(error, errors.TooLate):
                    gateway.clock = None
                elif isinstance(error, _OF_THE_GATEWAY):
                    gateway.fail()
                unsure = is_unsure(error) and not is_harmless(method)
                self.may_have_applied |= unsure
                if unsure and not (writes or has_id):
                    raise self.failure(error) from None
                # The cluster itself keeps such a Put from undoing a later write.
                is_fenced = getattr(request, "if_not_modified", False)
                yield from self.recover(
                    error, unsure and bool(writes) and not is_fenced
                )

    def recover(self, error: errors.Error, settle: bool = False) -> Steps[None]:
        """Waits for the next try, or raises the error if there is to be none."""
        if not is_passing(error):
            raise self.failure(error) from None
        if isinstance(error, errors.TooLate):
            self.window = min(2 * self.window, self.left())
        yield from self.pause(
            error, self.settled_at - time.monotonic() if settle else 0
        )

    def pause(self, cause: errors.Error, at_least: float = 0) -> Steps[None]:
        seconds = max(random.uniform(0, self.longest_pause), at_least)
        self.longest_pause = min(2 * self.longest_pause, PAUSE_MAX)
        if seconds + PAUSE_MIN >= self.left():
            raise self.failure(cause) from None
        yield Pause(seconds)

    def failure(self, error: errors.Error) -> errors.Error:
        error.may_have_applied |= self.may_have_applied
        return error

    def _gateway(self) -> Steps[tuple[Gateway, Clock]]:
        patience = PROBE
        while True:
            gateway = self.gateways.next()
            if (clock := gateway.clock) and clock.is_recent():
                return gateway, clock
            request = kv.GetTimeRequest()
            seconds = min(patience, self.left() / min(len(self.gateways.all), 2))
            # Meanwhile other calls go elsewhere.
            gateway.fail()
            try:
                reading = yield Send(
                    gateway.address, method_of(request), request, seconds
                )
            except errors.Error as error:
                patience *= 2 if isinstance(error, errors.DeadlineExceeded) else 1
                error.add_note(f"The gateway was {gateway.address}.")
                if isinstance(error, errors.OtherRelease) and self.gateways.all[1:]:
                    yield from self.pause(error)
                else:
                    yield from self.recover(error)
            else:
                clock = gateway.clock = Clock(reading, time.monotonic())
                gateway.rests_until = float("-inf")
                return gateway, clock
