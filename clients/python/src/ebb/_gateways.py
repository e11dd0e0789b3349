"""Which gateway takes the next call, and what time it is there."""

import itertools
import random
import time
from collections.abc import Iterable
from dataclasses import dataclass

from ebb.v1.key_value_pb2 import GetTimeResponse

#: For how long a gateway that has failed is passed over.
REST = 5.0
#: For how long a reading of a gateway's clock is used.
CLOCK_LIFE = 60.0


@dataclass(frozen=True)
class Clock:
    reading: GetTimeResponse
    read_at: float

    def nanoseconds_in(self, seconds: float) -> int:
        """The gateway's clock will show at least this."""
        since = time.monotonic() - self.read_at + seconds
        return self.reading.now.ToNanoseconds() + int(since * 1e9)

    def max_offset(self) -> float:
        return self.reading.max_clock_offset.ToTimedelta().total_seconds()

    def is_recent(self) -> bool:
        return time.monotonic() < self.read_at + CLOCK_LIFE


@dataclass
class Gateway:
    address: str
    #: None until it has answered, and after it has failed.
    clock: Clock | None = None
    rests_until: float = float("-inf")

    def fail(self) -> None:
        self.clock, self.rests_until = None, time.monotonic() + REST


class Gateways:
    def __init__(self, addresses: str | Iterable[str]) -> None:
        listed = addresses.split(",") if isinstance(addresses, str) else addresses
        self.all = [Gateway(address.strip()) for address in listed]
        if not self.all:
            raise ValueError("give the address of at least one gateway")
        for gateway in self.all:
            host, _, port = gateway.address.rpartition(":")
            if not host or "/" in host or not port.isdecimal():
                raise ValueError(f"{gateway.address!r} is not of the form HOST:PORT")
        self.turns = itertools.count(random.randrange(len(self.all)))

    def next(self) -> Gateway:
        now = time.monotonic()
        if rested := [it for it in self.all if it.rests_until <= now]:
            return rested[next(self.turns) % len(rested)]
        return min(self.all, key=lambda it: it.rests_until)
