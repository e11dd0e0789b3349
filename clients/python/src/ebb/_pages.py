"""Follows page tokens, through streams that break too."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from google.protobuf.message import Message

from ebb import errors
from ebb._call import Call
from ebb._methods import method_of
from ebb._steps import Emit, Listing, Receive

T = TypeVar("T")


def listed(
    new_call: Callable[[], Call], first: Message, items: Callable[[Any], Iterable[T]]
) -> Listing[T]:
    """Each page has the whole timeout."""
    request: Any = type(first)()
    request.CopyFrom(first)
    is_streamed, stream = method_of(request).server_streaming, None
    call = new_call()
    try:
        while True:
            if not is_streamed:
                page = yield from call.run(request)
            else:
                if stream is None:
                    stream = yield from call.run(request)
                try:
                    page = yield Receive(stream)
                except errors.Error as error:
                    stream = None
                    yield from call.recover(error)
                    continue
            for item in items(page):
                yield Emit(item)
            if not page.next_page_token:
                return
            request.page_token, call = page.next_page_token, new_call()
    finally:
        if stream is not None:
            stream.cancel()
