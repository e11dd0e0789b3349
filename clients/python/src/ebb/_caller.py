"""What a client shares with its buckets and jobs."""

import copy
from typing import Any, Self

from google.protobuf.message import Message

from ebb._call import Call
from ebb._gateways import Gateways
from ebb._methods import method_of
from ebb._steps import Steps
from ebb._transport import Channels


class Caller:
    def __init__(
        self, gateways: Gateways, channels: Channels[Any], timeout: float
    ) -> None:
        if not 0 < timeout < 1e9:
            raise ValueError("the timeout must be a positive number of seconds")
        self._gateways, self._channels, self._timeout = gateways, channels, timeout

    def within(self, seconds: float) -> Self:
        """The same, with another timeout for each call."""
        other = copy.copy(self)
        Caller.__init__(other, self._gateways, self._channels, seconds)
        return other

    def _new_call(self) -> Call:
        return Call(self._gateways, self._timeout)

    def _start(self, request: Message) -> Steps[str]:
        if "job_id" not in method_of(request).output_type.fields_by_name:
            raise TypeError(f"a {request.DESCRIPTOR.name} starts no job")
        job_id: str = (yield from self._new_call().run(request)).job_id
        if not job_id:
            raise ValueError("the request has started no job; see its change_method")
        return job_id
