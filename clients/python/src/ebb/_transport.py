"""What the blocking channels and those of asyncio have in common."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, Generic, TypeVar

import grpc
from google.protobuf.message_factory import GetMessageClass
from google.rpc import error_details_pb2, status_pb2

from ebb import errors
from ebb._steps import Send

C = TypeVar("C", bound=grpc.Channel | grpc.aio.Channel)

# Pings find a frozen gateway, so a slow call is never taken for a lost one.
OPTIONS = {
    "grpc.keepalive_time_ms": 1000,
    "grpc.keepalive_timeout_ms": 2000,
    "grpc.http2.ping_timeout_ms": 2000,
    "grpc.http2.max_pings_without_data": 0,
    "grpc.initial_reconnect_backoff_ms": 200,
    "grpc.max_reconnect_backoff_ms": 1000,
    "grpc.max_receive_message_length": 1 << 30,
    "grpc.use_local_subchannel_pool": 1,
}


class Channels(Generic[C]):
    """Opens each as it is first used, which may be after a fork."""

    def __init__(
        self,
        plain: Callable[..., C],
        secure: Callable[..., C],
        token: str | None,
        ca_cert: str | os.PathLike[str] | None,
        tls: bool,
        tls_name: str | None,
    ) -> None:
        self.plain, self.secure = plain, secure
        token = None if token is None else token.strip()
        if token is not None and not (token.isascii() and token.isprintable()):
            raise ValueError("the token is not one line of ASCII characters")
        self.metadata = [("authorization", f"Bearer {token}")] if token else []
        self.roots = None if ca_cert is None else Path(ca_cert).read_bytes()
        self.has_tls = tls or ca_cert is not None or tls_name is not None
        name = {"grpc.ssl_target_name_override": tls_name} if tls_name else {}
        self.options = [*OPTIONS.items(), *name.items()]
        self.open: dict[str, C] = {}

    def dial(self, address: str) -> C:
        if not self.has_tls:
            return self.plain(address, self.options)
        credentials = grpc.ssl_channel_credentials(self.roots)
        return self.secure(address, credentials, self.options)

    def send(self, send: Send) -> Any:
        if send.address not in self.open:
            self.open.setdefault(send.address, self.dial(send.address))
        channel, method = self.open[send.address], send.method
        kind: Callable[..., Any] = (
            channel.unary_stream if method.server_streaming else channel.unary_unary
        )
        stub = kind(
            f"/{method.containing_service.full_name}/{method.name}",
            type(send.request).SerializeToString,
            GetMessageClass(method.output_type).FromString,
        )
        return stub(send.request, timeout=send.seconds, metadata=self.metadata)

    def take_all(self) -> list[C]:
        taken, self.open = self.open, {}
        return list(taken.values())


def explain(failure: grpc.RpcError) -> errors.Error:
    """The error that a gateway sent or, failing that, what the transport can prove."""
    message = failure.details() or ""
    trailers: Any = failure.trailing_metadata() or ()
    status = dict(tuple(trailers)).get("grpc-status-details-bin", b"")
    info = error_details_pb2.ErrorInfo()
    if any(it.Unpack(info) for it in status_pb2.Status.FromString(status).details):
        return errors.of_reason(info.reason, message)
    match failure.code():
        case grpc.StatusCode.DEADLINE_EXCEEDED:
            return errors.DeadlineExceeded("no answer came within the timeout")
        case grpc.StatusCode.UNIMPLEMENTED:
            return errors.OtherRelease(
                "the address is not the public port of a gateway that has this call"
            )
        case grpc.StatusCode.UNAVAILABLE if message.startswith("failed to connect"):
            return errors.Unreachable(message)
        case _:
            return errors.NoAnswer(message)
