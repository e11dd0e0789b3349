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
    for batch in _batches(requests):
        call = new_call()
        while batch:
            answer = yield from call.run(batch_of(requests=batch))
            again: list[tuple[R, errors.Error]] = []
            for request, result in zip(batch, answer.results, strict=True):
                if result.HasField("response"):
                    take(request.key, result.response)
                    continue
                error = errors.of_reason(result.error.reason, result.error.message)
                if not isinstance(request, kv.GetRequest):
                    error.may_have_applied = is_unsure(error)
                elif isinstance(error, errors.ObjectTooLarge):
                    take(request.key, (yield from new_call().run(request)))
                    continue
                if is_passing(error):
                    again.append((request, error))
                else:
                    failed[request.key] = error
            batch = [request for request, _ in again]
            if again:
                unsure = any(error.may_have_applied for _, error in again)
                call.may_have_applied |= unsure
                yield from call.recover(again[0][1], settle=unsure)
    if failed:
        raise errors.BatchFailed(failed)
