"""The steps of what is not about one bucket."""

import inspect
import math
import time
from collections.abc import Callable
from datetime import timedelta
from typing import TypeVar

from google.protobuf.message import Message

from ebb import errors
from ebb._call import Call
from ebb._caller import Caller
from ebb._pages import listed
from ebb._steps import Emit, Listing, Steps
from ebb.v1 import feeds_pb2 as feeds
from ebb.v1 import jobs_pb2 as jobs

M = TypeVar("M", bound=Message)

#: For how long one request waits for an event, or for a job to end.
POLL = 20.0


class ClientSteps(Caller):
    def _call(self, request: Message, response: type[M]) -> Steps[M]:
        """Makes any call of `ebb.v1` that has one answer."""
        return self._new_call().ask(request, response)

    def _pages(self, request: Message, response: type[M]) -> Listing[M]:
        """Makes any call that has a `page_token`, and gives all of its pages."""
        return listed(self._new_call, request, lambda page: [page])

    def _feed(
        self,
        name: str,
        *,
        follow: bool = True,
        ack: bool = True,
        on_gap: Callable[[feeds.FeedGap], None] | None = None,
    ) -> Listing[feeds.FeedEvent]:
        """The events after the last acknowledgement; with `follow`, for ever.

        A page of them is acknowledged once the loop asks for what follows it. A gap
        raises FeedGap, and does so again until `on_gap` is given and returns.
        """
        if inspect.iscoroutinefunction(on_gap):
            raise TypeError("on_gap is not awaited, so it must be a plain function")
        wait = POLL if follow else 0
        request = feeds.ReadFeedRequest(name=name, wait=timedelta(seconds=wait))
        while True:
            call = Call(self._gateways, wait + self._timeout)
            page = yield from call.ask(request, feeds.ReadFeedResponse)
            if page.HasField("gap"):
                if on_gap is None:
                    raise errors.FeedGap(page.gap)
                on_gap(page.gap)
            for event in page.events:
                yield Emit(event)
            if page.events or page.HasField("gap"):
                if ack:
                    done = feeds.AckFeedRequest(name=name, cursor=page.cursor)
                    yield from self._new_call().run(done)
            elif not follow:
                return
            request.cursor = page.cursor


class JobSteps(Caller):
    def __init__(self, client: Caller, job_id: str) -> None:
        super().__init__(client._gateways, client._channels, client._timeout)
        self.id = job_id

    def _status(self) -> Steps[jobs.Job]:
        return self._new_call().ask(jobs.GetJobRequest(job_id=self.id), jobs.Job)

    def _cancel(self) -> Steps[jobs.Job]:
        return self._new_call().ask(jobs.CancelJobRequest(job_id=self.id), jobs.Job)

    def _wait(self, timeout: float = math.inf) -> Steps[jobs.Job]:
        """Gives the job once it is done. Raises JobFailed, or TimeoutError."""
        deadline = time.monotonic() + timeout
        while True:
            wait = max(min(POLL, deadline - time.monotonic()), 0)
            request = jobs.WaitJobRequest(
                job_id=self.id, timeout=timedelta(seconds=wait)
            )
            call = Call(self._gateways, wait + self._timeout)
            job = yield from call.ask(request, jobs.Job)
            if job.state == jobs.JOB_STATE_DONE:
                return job
            if job.state in (jobs.JOB_STATE_FAILED, jobs.JOB_STATE_CANCELLED):
                raise errors.JobFailed(job)
            if time.monotonic() >= deadline:
                raise TimeoutError(f"job {self.id} has not ended")
