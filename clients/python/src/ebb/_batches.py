"""Any number of requests, in batches that the cluster takes."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from google.protobuf.message import Message

from ebb import errors
from ebb._call import Call, is_passing, is_unsure
from ebb._steps import Steps
from ebb.v1 import key_value_pb2 as kv

R = TypeVar("R", kv.GetRequest, kv.PutRequest, kv.DeleteRequest)

MOST_REQUESTS = 500
MOST_BYTES = 4 << 20


def _batches(requests: Iterable[R]) -> Iterator[list[R]]:
    batch: dict[str, R] = {}
    size = 0
    for request in requests:
        size += request.ByteSize()
        # A batch has no order, so a key that comes again waits for the next.
        is_full = size > MOST_BYTES or len(batch) == MOST_REQUESTS
        if batch and (is_full or request.key in batch):
            yield list(batch.values())
            batch, size = {}, request.ByteSize()
        batch[request.key] = request
    if batch:
        yield list(batch.values())


def in_batches(
    new_call: Callable[[], Call],
    batch_of: Callable[..., Message],
    requests: Iterable[R],
    take: Callable[[str, Any], None] = lambda key, response: None,
) -> Steps[None]:
    """Goes on past keys that are refused, and stops where the cluster is away."""
    failed: dict[str, errors.Error] = {}
    has_written = False
    for batch in _batches(requests):
        call = new_call()
        try:
            yield from _one_batch(call, new_call, batch_of, batch, take, failed)
        except errors.LimitExceeded as error:
            failed |= {request.key: error for request in batch}
        except errors.Error as error:
            error.may_have_applied |= has_written
            error.add_note(f"The keys from {batch[0].key!r} on may not have been done.")
            raise
        has_written = not isinstance(batch[0], kv.GetRequest)
    if failed:
        raise errors.BatchFailed(failed)


def _one_batch(
    call: Call,
    new_call: Callable[[], Call],
    batch_of: Callable[..., Message],
    batch: list[R],
    take: Callable[[str, Any], None],
    failed: dict[str, errors.Error],
) -> Steps[None]:
    is_write = not isinstance(batch[0], kv.GetRequest)
    while batch:
        answer = yield from call.run(batch_of(requests=batch))
        again: list[tuple[R, errors.Error]] = []
        for request, result in zip(batch, answer.results, strict=True):
            try:
                response, refusal = result.response, result.error
                if refusal.reason == errors.ObjectTooLarge.reason and not is_write:
                    response = yield from new_call().run(request)
                elif result.HasField("error"):
                    raise errors.of_reason(refusal.reason, refusal.message)
                take(request.key, response)
                call.may_have_applied |= is_write
            except errors.Error as error:
                error.may_have_applied = is_write and is_unsure(error)
                if is_passing(error):
                    again.append((request, error))
                else:
                    failed[request.key] = error
        batch = [request for request, _ in again]
        if again:
            unsure = any(error.may_have_applied for _, error in again)
            call.may_have_applied |= unsure
            yield from call.recover(again[0][1], settle=unsure)
