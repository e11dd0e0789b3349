"""The steps of a bucket's operations."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Generic, TypeVar, Unpack

from ebb import errors
from ebb._batches import MOST_REQUESTS, in_batches
from ebb._call import Call
from ebb._caller import Caller
from ebb._marks import MARKS, marks_of, may_have_lost, new_mark, with_mark
from ebb._pages import listed
from ebb._steps import Listing, Steps
from ebb.filters import Filter, filter_message, several
from ebb.objects import Codec, Details, Object, Term, indexes_of, put_request, term
from ebb.v1 import aae_fold_pb2 as fold
from ebb.v1 import key_value_pb2 as kv

T = TypeVar("T")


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
        replacing: Object[T] | None = None,
        **details: Unpack[Details],
    ) -> Steps[None]:
        """Writes a value.

        With `if_absent` it raises KeyExists if the key has one. With `replacing`, the
        result of a get, it raises Modified if the key was written or deleted since.
        """
        call, request = self._new_call(), self._put_request(key, value, details)
        request.if_none_match = if_absent
        if not if_absent and replacing is None:
            yield from call.run(request)
            return
        with new_mark() as mark:
            marks = marks_of(self._current(replacing.response)) if replacing else []
            request.metadata[MARKS] = with_mark(marks, mark)
            if replacing:
                request.context = replacing.response.context
                request.if_not_modified = True
            try:
                yield from call.run(request)
                return
            except (errors.KeyExists, errors.Modified) as error:
                if not call.may_have_applied:
                    raise
                refusal = error

            def refuse(value: T) -> T:
                refusal.may_have_applied = False
                raise refusal

            if not (yield from self._change(call, key, refuse, {}, mark, marks)):
                raise refusal

    def _update(
        self, key: str, function: Callable[[T], T], **details: Unpack[Details]
    ) -> Steps[T | None]:
        """Replaces a value by `function` of it, and gives that; None if there is none.

        `function` may be called several times, and one result is kept. The indexes,
        the metadata and the value's own TTL stay, unless they are given.
        """
        with new_mark() as mark:
            call = self._new_call()
            changed = yield from self._change(call, key, function, details, mark, [])
        return changed[0] if changed else None

    def _change(
        self,
        call: Call,
        key: str,
        function: Callable[[T], T],
        details: Details,
        mark: str,
        marks_before: Sequence[str],
    ) -> Steps[tuple[T] | None]:
        read = self._get_request(key, touch=False)
        read.r = read.pr = "quorum"
        while found := self._object(key, (yield from call.run(read))):
            current = self._current(found.response)
            marks = marks_of(current)
            if mark in marks:
                # It may be on one replica only, so it is written again as it is.
                value, given = found.value, Details()
            elif call.may_have_applied and may_have_lost(marks, marks_before):
                raise call.failure(
                    errors.NoAnswer("a try got no answer, and may have applied")
                )
            else:
                value, given = function(found.value), details
                if value is None:
                    raise TypeError("the function must return the new value")
            kept = Details(
                indexes=indexes_of(current),
                metadata=found.metadata,
                content_type=found.content_type,
            )
            if current[-1].HasField("ttl") and "expires_at" not in given:
                kept["ttl"] = current[-1].ttl.ToTimedelta()
            request = self._put_request(key, value, kept | given)
            request.metadata[MARKS] = with_mark(marks, mark)
            request.context, request.if_not_modified = found.response.context, True
            if not call.may_have_applied:
                marks_before = marks
            try:
                yield from call.run(request)
                return (value,)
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
        yield from in_batches(self._new_call, kv.BatchPutRequest, requests)

    def _delete_many(self, keys: Iterable[str]) -> Steps[None]:
        requests = map(self._delete_request, several(keys))
        yield from in_batches(self._new_call, kv.BatchDeleteRequest, requests)

    def _delete_where(self, index: str, equals: Term) -> Steps[int]:
        """Deletes the keys that have an index entry, and gives their number."""
        request = self._query_request(index, term(equals), None, None)
        request.page_size = MOST_REQUESTS
        count, failed = 0, dict[str, errors.Error]()
        while True:
            page = yield from self._new_call().ask(request, kv.QueryResponse)
            try:
                yield from self._delete_many(match.key for match in page.matches)
            except errors.BatchFailed as error:
                failed |= error.errors
            count += len(page.matches)
            request.page_token = page.next_page_token
            if not request.page_token:
                break
        if failed:
            raise errors.BatchFailed(failed)
        return count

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
