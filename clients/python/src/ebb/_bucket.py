"""The steps of a bucket's operations."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from types import EllipsisType
from typing import Generic, TypeVar, Unpack

from ebb import errors
from ebb._batches import MOST_REQUESTS, in_batches
from ebb._call import Call
from ebb._caller import Caller
from ebb._marks import MARKS, Marks, new_mark, writer
from ebb._pages import listed
from ebb._steps import Listing, Steps
from ebb.filters import Filter, filter_message, several
from ebb.objects import (
    Codec,
    Details,
    Object,
    Term,
    check_stored,
    details_of,
    put_request,
    term,
)
from ebb.v1 import aae_fold_pb2 as fold
from ebb.v1 import key_value_pb2 as kv

T = TypeVar("T")

ROUNDS = 8


@dataclass
class Tries(Generic[T]):
    """The conditional writes of one call that may have applied."""

    writer: str
    #: Raised if that cannot be found out.
    lost: errors.Error
    #: What each would have written, by its mark.
    results: dict[str, T]
    #: What the first was made on.
    before: Marks


class BucketSteps(Caller, Generic[T]):
    def __init__(
        self,
        client: Caller,
        name: str,
        codec: Codec[T],
        resolve: Callable[[Sequence[T]], T] | None,
    ) -> None:
        super().__init__(client._gateways, client._channels, client._timeout)
        self.bucket_type, self.name = split(name)
        self._codec, self._resolve = codec, resolve

    def _get(self, key: str, *, touch: bool = False) -> Steps[Object[T] | None]:
        """None if the key has no live value. `touch` also restarts its TTL."""
        request = self._get_request(key, touch)
        return self._object(key, (yield from self._new_call().run(request)))

    def _put(
        self,
        key: str,
        value: T,
        *,
        if_absent: bool = False,
        replacing: Object[T] | None | EllipsisType = ...,
        **details: Unpack[Details],
    ) -> Steps[None]:
        """Writes a value.

        With `if_absent` it raises KeyExists if the key has one. With `replacing`, the
        result of a get, it raises Modified if the key was written or deleted since.
        """
        call, request = self._new_call(), self._put_request(key, value, details)
        request.if_none_match = if_absent
        if replacing is None:
            raise errors.Modified("the key had no value to replace")
        if not if_absent and replacing is ...:
            check_stored((yield from call.run(request)))
            return
        with writer() as name:
            mark = new_mark(name)
            marks = Marks(origin=mark)
            if isinstance(replacing, Object):
                marks = Marks.of(self._current(replacing.response))
                request.context = replacing.response.context
                request.if_not_modified = True
            request.metadata[MARKS] = marks.and_also(mark)
            try:
                check_stored((yield from call.run(request)))
                return
            except (errors.KeyExists, errors.Modified) as error:
                if not call.may_have_applied:
                    raise
                refusal = error

            def refuse(value: T) -> T:
                refusal.may_have_applied = False
                raise refusal

            tries = Tries(name, refusal, {mark: value}, marks)
            if not (yield from self._change(call, key, refuse, {}, tries)):
                raise refusal

    def _update(
        self, key: str, function: Callable[[T], T], **details: Unpack[Details]
    ) -> Steps[T | None]:
        """Replaces a value by `function` of it, and gives that; None if there is none.

        `function` may be called several times, and one result is kept. The indexes,
        the metadata and the value's own TTL stay, unless they are given.
        """
        with writer() as name:
            lost = errors.NoAnswer("a try got no answer, and may have applied")
            tries = Tries[T](name, lost, {}, Marks(""))
            call = self._new_call()
            changed = yield from self._change(call, key, function, details, tries)
        return changed[0] if changed else None

    def _change(
        self,
        call: Call,
        key: str,
        function: Callable[[T], T],
        details: Details,
        tries: Tries[T],
    ) -> Steps[tuple[T] | None]:
        read = self._get_request(key, touch=False)
        read.r = read.pr = "quorum"
        while found := self._object(key, (yield from call.run(read))):
            current = self._current(found.response)
            marks = Marks.of(current)
            if not call.may_have_applied:
                tries.results, tries.before = {}, marks
            if mark := next((it for it in marks.all if it in tries.results), None):
                # It may be on one replica only, so it is written again as it is.
                value, given = found.value, Details()
            elif marks.may_have_lost_one_after(tries.before):
                raise call.failure(tries.lost)
            else:
                value, given, mark = (
                    function(found.value),
                    details,
                    new_mark(tries.writer),
                )
                if value is None:
                    raise TypeError("the function must return the new value")
                tries.results[mark] = value
            request = self._put_request(key, value, details_of(current, given))
            request.metadata[MARKS] = marks.and_also(mark)
            request.context, request.if_not_modified = found.response.context, True
            try:
                check_stored((yield from call.run(request)))
                return (tries.results[mark],)
            except errors.Modified as error:
                yield from call.pause(error)
        return None

    def _touch(self, key: str) -> Steps[bool]:
        """Restarts a key's TTL. False if it has no live value."""
        request = kv.TouchRequest(
            bucket_type=self.bucket_type, bucket=self.name, key=key
        )
        return (yield from self._new_call().ask(request, kv.TouchResponse)).found

    def _delete(self, key: str) -> Steps[None]:
        """Deletes all that a key holds."""
        yield from self._new_call().run(self._delete_request(key))

    def _get_many(
        self, keys: Iterable[str], *, touch: bool = False
    ) -> Steps[dict[str, Object[T]]]:
        """Leaves out the keys that have no live value."""
        answers: dict[str, kv.GetResponse] = {}
        requests = (self._get_request(key, touch) for key in several(keys))
        yield from in_batches(
            self._new_call, kv.BatchGetRequest, requests, answers.__setitem__
        )
        objects = (self._object(key, answer) for key, answer in answers.items())
        return {found.key: found for found in objects if found}

    def _put_many(
        self,
        items: Mapping[str, T] | Iterable[tuple[str, T] | tuple[str, T, Details]],
        **details: Unpack[Details],
    ) -> Steps[None]:
        """Each item is a key and a value, and may have details of its own."""
        requests = (
            self._put_request(it[0], it[1], details | (it[2] if len(it) == 3 else {}))
            for it in (items.items() if isinstance(items, Mapping) else items)
        )
        yield from in_batches(
            self._new_call,
            kv.BatchPutRequest,
            requests,
            lambda _, response: check_stored(response),
        )

    def _delete_many(self, keys: Iterable[str]) -> Steps[None]:
        requests = map(self._delete_request, several(keys))
        yield from in_batches(self._new_call, kv.BatchDeleteRequest, requests)

    def _delete_where(self, index: str, equals: Term) -> Steps[int]:
        """Deletes the keys that have an index entry, and gives their number."""
        request = self._query_request(index, term(equals), None, None)
        request.page_size = MOST_REQUESTS
        deleted, failed = set[str](), dict[str, errors.Error]()
        # A value that is being moved to another key is found there by the next round.
        for _ in range(ROUNDS):
            count, request.page_token = len(deleted), ""
            while True:
                page = yield from self._new_call().ask(request, kv.QueryResponse)
                keys = {match.key for match in page.matches} - deleted
                deleted |= keys
                try:
                    yield from self._delete_many(keys)
                except errors.BatchFailed as error:
                    failed |= error.errors
                request.page_token = page.next_page_token
                if not request.page_token:
                    break
            if len(deleted) == count:
                break
        if failed:
            raise errors.BatchFailed(failed)
        return len(deleted)

    def _query(
        self,
        index: str,
        equals: Term | None = None,
        *,
        start: Term | None = None,
        end: Term | None = None,
    ) -> Listing[str]:
        """The keys with a term, or one in a range with both ends, ordered by term."""
        bounds = [None if it is None else term(it) for it in (equals, start, end)]
        if not any(bounds) and index != "$key":
            raise TypeError("give a term, or a start or an end")
        request = self._query_request(index, *bounds)
        return listed(self._new_call, request, lambda it: (m.key for m in it.matches))

    def _find_keys(self, **filter: Unpack[Filter]) -> Listing[fold.KeyInfo]:
        """The live keys that match, in no order."""
        request = fold.FindKeysRequest(filter=self._filter(filter))
        return listed(self._new_call, request, lambda page: page.keys)

    def _find_tombs(self, **filter: Unpack[Filter]) -> Listing[fold.KeyInfo]:
        request = fold.FindTombsRequest(filter=self._filter(filter))
        return listed(self._new_call, request, lambda page: page.keys)

    def _stats(self, **filter: Unpack[Filter]) -> Steps[fold.ObjectStatsResponse]:
        request = fold.ObjectStatsRequest(filter=self._filter(filter))
        return self._new_call().ask(request, fold.ObjectStatsResponse)

    def _erase_request(
        self, purge: bool, reason: str, rate_limit: int | None, filter: Filter
    ) -> fold.EraseKeysRequest:
        if not filter:
            raise TypeError("give a filter; DropBucket removes a whole bucket")
        return fold.EraseKeysRequest(
            filter=self._filter(filter),
            change_method=fold.CHANGE_METHOD_JOB,
            purge=purge,
            reason=reason,
            rate_limit=rate_limit,
        )

    def _current(self, response: kv.GetResponse) -> Sequence[kv.Sibling]:
        """The siblings that the key's value is made of."""
        return response.siblings if self._resolve else response.siblings[-1:]

    def _object(self, key: str, response: kv.GetResponse) -> Object[T] | None:
        if not response.found:
            return None
        values = [self._codec.decode(it.value) for it in self._current(response)]
        value = self._resolve(values) if self._resolve and values[1:] else values[0]
        return Object.of(key, value, response)

    def _filter(self, given: Filter) -> fold.Filter:
        return filter_message(self.bucket_type, self.name, given)

    def _get_request(self, key: str, touch: bool) -> kv.GetRequest:
        return kv.GetRequest(
            bucket_type=self.bucket_type, bucket=self.name, key=key, touch=touch
        )

    def _put_request(self, key: str, value: T, details: Details) -> kv.PutRequest:
        typed = Details(content_type=self._codec.content_type) | details
        request = put_request(self._codec.encode(value), typed)
        request.bucket_type, request.bucket = self.bucket_type, self.name
        request.key = key
        return request

    def _delete_request(self, key: str) -> kv.DeleteRequest:
        return kv.DeleteRequest(bucket_type=self.bucket_type, bucket=self.name, key=key)

    def _query_request(
        self,
        index: str,
        equals: kv.Term | None,
        start: kv.Term | None,
        end: kv.Term | None,
    ) -> kv.QueryRequest:
        request = kv.QueryRequest(
            bucket_type=self.bucket_type, bucket=self.name, index=index, equals=equals
        )
        for name, bound in (("from", start), ("to", end)):
            if bound is not None:
                getattr(request, name).CopyFrom(bound)
        return request


def split(name: str) -> tuple[str, str]:
    """TYPE/BUCKET, or a bucket of the default type."""
    bucket_type, slash, bucket = name.partition("/")
    return (bucket_type, bucket) if slash else ("default", name)
