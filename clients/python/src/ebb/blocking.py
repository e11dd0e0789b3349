"""The blocking client. Threads may share one."""

import functools
import os
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from typing import Any, Concatenate, ParamSpec, Self, TypeVar, Unpack, overload

import grpc
from google.protobuf.message import Message

from ebb._bucket import BucketSteps
from ebb._client import ClientSteps, JobSteps
from ebb._gateways import Gateways
from ebb._steps import (
    Emit,
    Listing,
    Pause,
    Receive,
    Send,
    Step,
    Steps,
    advance,
    emitted,
)
from ebb._transport import Channels, explain
from ebb.filters import Filter
from ebb.objects import BYTES, Codec

P = ParamSpec("P")
R = TypeVar("R")
S = TypeVar("S")
T = TypeVar("T")


class _Runner:
    _channels: Channels[Any]

    def _take(self, step: Step) -> Any:
        try:
            match step:
                case Send():
                    return self._channels.send(step)
                case Receive(stream):
                    return next(stream)
                case Pause(seconds):
                    return time.sleep(seconds)
        except grpc.RpcError as failure:
            return explain(failure)

    def _iterate(self, steps: Listing[R]) -> Iterator[R]:
        answer = None
        with closing(steps):
            while step := advance(steps, answer):
                if isinstance(step, Emit):
                    answer = None
                    yield step.item
                else:
                    answer = self._take(step)

    def _run(self, steps: Steps[R]) -> R:
        (result,) = self._iterate(emitted(steps))
        return result


def _runs(
    steps: Callable[Concatenate[S, P], Steps[R]],
) -> Callable[Concatenate[S, P], R]:
    @functools.wraps(steps)
    def method(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> Any:
        return self._run(steps(self, *args, **kwargs))

    return method


def _iterates(
    steps: Callable[Concatenate[S, P], Listing[R]],
) -> Callable[Concatenate[S, P], Iterator[R]]:
    @functools.wraps(steps)
    def method(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> Any:
        return self._iterate(steps(self, *args, **kwargs))

    return method


class Job(JobSteps, _Runner):
    status = _runs(JobSteps._status)
    cancel = _runs(JobSteps._cancel)
    wait = _runs(JobSteps._wait)


class Bucket(BucketSteps[T], _Runner):
    get = _runs(BucketSteps[T]._get)
    put = _runs(BucketSteps[T]._put)
    update = _runs(BucketSteps[T]._update)
    touch = _runs(BucketSteps[T]._touch)
    delete = _runs(BucketSteps[T]._delete)
    get_many = _runs(BucketSteps[T]._get_many)
    put_many = _runs(BucketSteps[T]._put_many)
    delete_many = _runs(BucketSteps[T]._delete_many)
    delete_where = _runs(BucketSteps[T]._delete_where)
    stats = _runs(BucketSteps[T]._stats)
    query = _iterates(BucketSteps[T]._query)
    find_keys = _iterates(BucketSteps[T]._find_keys)
    find_tombs = _iterates(BucketSteps[T]._find_tombs)

    def erase(
        self,
        *,
        purge: bool = False,
        reason: str = "",
        rate_limit: int | None = None,
        **filter: Unpack[Filter],
    ) -> Job:
        """Starts a job that erases what matches."""
        request = self._erase_request(purge, reason, rate_limit, filter)
        return Job(self, self._run(self._start(request)))


class Client(ClientSteps, _Runner):
    call = _runs(ClientSteps._call)
    pages = _iterates(ClientSteps._pages)
    feed = _iterates(ClientSteps._feed)

    @overload
    def bucket(
        self, name: str, *, resolve: Callable[[Sequence[bytes]], bytes] | None = None
    ) -> Bucket[bytes]: ...

    @overload
    def bucket(
        self,
        name: str,
        codec: Codec[T],
        *,
        resolve: Callable[[Sequence[T]], T] | None = None,
    ) -> Bucket[T]: ...

    def bucket(self, name: str, codec: Any = BYTES, *, resolve: Any = None) -> Any:
        """TYPE/BUCKET. Of siblings the latest counts, unless `resolve` merges them."""
        return Bucket(self, name, codec, resolve)

    def start(self, request: Message) -> Job:
        """Makes any call that starts a job."""
        return Job(self, self._run(self._start(request)))

    def job(self, job_id: str) -> Job:
        return Job(self, job_id)

    def close(self) -> None:
        for channel in self._channels.take_all():
            channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def connect(
    addresses: str | Iterable[str],
    *,
    token: str | None = None,
    ca_cert: str | os.PathLike[str] | None = None,
    tls: bool = False,
    tls_name: str | None = None,
    timeout: float = 30,
) -> Client:
    """`addresses` are gateways, as HOST:PORT. `timeout` is each call's, in seconds."""
    plain, secure = grpc.insecure_channel, grpc.secure_channel
    channels = Channels[grpc.Channel](plain, secure, token, ca_cert, tls, tls_name)
    return Client(Gateways(addresses), channels, timeout)
