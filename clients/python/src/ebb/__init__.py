"""The client of the Ebb key-value store. `ebb.aio` has the same for asyncio."""

from ebb import aio, errors
from ebb._methods import SERVICE_CONFIG
from ebb.blocking import Bucket, Client, Job, connect
from ebb.errors import Error
from ebb.filters import Filter
from ebb.objects import BYTES, JSON, TEXT, Codec, Details, Object

__all__ = [
    "BYTES",
    "JSON",
    "SERVICE_CONFIG",
    "TEXT",
    "Bucket",
    "Client",
    "Codec",
    "Details",
    "Error",
    "Filter",
    "Job",
    "Object",
    "aio",
    "connect",
    "errors",
]
