"""A gateway that passes calls on to a real one, and mishandles some."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc

Forward = Callable[[], bytes]


class Lossy(grpc.GenericRpcHandler):
    """The first call of `method` goes to `mishandle`, and gets no answer."""

    def __init__(
        self, real: grpc.Channel, method: str, mishandle: Callable[[Forward], object]
    ) -> None:
        self.real, self.method, self.mishandle = real, method, mishandle
        self.calls = 0
        self.address = ""

    def service(self, details: grpc.HandlerCallDetails) -> grpc.RpcMethodHandler | None:
        if not details.method.startswith("/ebb."):
            return None

        def handle(request: bytes, context: grpc.ServicerContext) -> bytes:
            def forward() -> bytes:
                return self.real.unary_unary(details.method)(request)

            if details.method.endswith(f"/{self.method}"):
                self.calls += 1
                if self.calls == 1:
                    self.mishandle(forward)
                    context.abort(grpc.StatusCode.UNAVAILABLE, "connection lost")
            try:
                return forward()
            except grpc.RpcError as error:
                context.set_trailing_metadata(error.trailing_metadata())
                context.abort(error.code(), error.details())

        return grpc.unary_unary_rpc_method_handler(handle)


@contextmanager
def lossy(
    address: str, method: str, mishandle: Callable[[Forward], object]
) -> Iterator[Lossy]:
    with grpc.insecure_channel(address) as real:
        handler = Lossy(real, method, mishandle)
        server = grpc.server(ThreadPoolExecutor(4), [handler])
        handler.address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
        server.start()
        try:
            yield handler
        finally:
            server.stop(None)
