"""The client for asyncio. It belongs to the event loop that first uses it."""

import asyncio
import functools
import os
from collections.abc import (
    AsyncIterator,
    Callable,
    Coroutine,
    Generator,
    Iterable,
    Sequence,
)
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
from ebb.v1 import jobs_pb2

P = ParamSpec("P")
R = TypeVar("R")
S = TypeVar("S")
T = TypeVar("T")


class _Runner:
    _channels: Channels[Any]

    async def _take(self, step: Step) -> Any:
        try:
            match step:
                case Send():
                    call = self._channels.send(step)
                    return call if step.method.server_streaming else await call
                case Receive(stream):
                    return await stream.read()
                case Pause(seconds):
                    return await asyncio.sleep(seconds)
        except grpc.RpcError as failure:
            return explain(failure)

    async def _iterate(self, steps: Listing[R]) -> AsyncIterator[R]:
        answer = None
        with closing(steps):
            while step := advance(steps, answer):
                if isinstance(step, Emit):
                    answer = None
                    yield step.item
                else:
                    answer = await self._take(step)

    async def _run(self, steps: Steps[R]) -> R:
        (result,) = [it async for it in self._iterate(emitted(steps))]
        return result


def _runs(
    steps: Callable[Concatenate[S, P], Steps[R]],
) -> Callable[Concatenate[S, P], Coroutine[Any, Any, R]]:
    @functools.wraps(steps)
    async def method(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> Any:
        return await self._run(steps(self, *args, **kwargs))

    return method


def _iterates(
    steps: Callable[Concatenate[S, P], Listing[R]],
) -> Callable[Concatenate[S, P], AsyncIterator[R]]:
    @functools.wraps(steps)
    def method(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> Any:
        return self._iterate(steps(self, *args, **kwargs))

    return method


class Job(JobSteps, _Runner):
    status = _runs(JobSteps._status)
    cancel = _runs(JobSteps._cancel)
    wait = _runs(JobSteps._wait)

    def __await__(self) -> Generator[Any, None, jobs_pb2.Job]:
        return self.wait().__await__()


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

    async def erase(
        self,
        *,
        purge: bool = False,
        reason: str = "",
        rate_limit: int | None = None,
        **filter: Unpack[Filter],
    ) -> Job:
        """Starts a job that erases what matches."""
        request = self._erase_request(purge, reason, rate_limit, filter)
        return Job(self, await self._run(self._start(request)))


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

    async def start(self, request: Message) -> Job:
        """Makes any call that starts a job."""
        return Job(self, await self._run(self._start(request)))

    def job(self, job_id: str) -> Job:
        return Job(self, job_id)

    async def close(self) -> None:
        for channel in self._channels.take_all():
            await channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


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
    plain, secure = grpc.aio.insecure_channel, grpc.aio.secure_channel
    channels = Channels[grpc.aio.Channel](plain, secure, token, ca_cert, tls, tls_name)
    return Client(Gateways(addresses), channels, timeout)
