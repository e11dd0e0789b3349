"""Django's sessions, with a sliding expiry.

SESSION_ENGINE = "ebb.django"
EBB_SESSIONS = {"bucket": "sessions/web", "addresses": ["127.0.0.1:7700"]}
"""

import contextlib
import functools
from datetime import UTC, datetime, timedelta
from typing import Any

from asgiref.sync import sync_to_async
from django.conf import settings
from django.contrib.auth import SESSION_KEY as USER_KEY
from django.contrib.sessions.backends.base import CreateError, SessionBase, UpdateError
from django.core.exceptions import ImproperlyConfigured
from django.utils import timezone

from ebb import errors
from ebb.blocking import Bucket, connect
from ebb.objects import TEXT, Details

INDEX = "user"
#: An end that is nearer than this may have passed before the write arrives.
IN_FLIGHT = timedelta(seconds=1)


@functools.cache
def _bucket() -> Bucket[str]:
    options = dict(getattr(settings, "EBB_SESSIONS", {}))
    if not options.keys() >= {"addresses", "bucket"}:
        raise ImproperlyConfigured("EBB_SESSIONS needs `addresses` and `bucket`")
    name = options.pop("bucket")
    return connect(**options).bucket(name, TEXT)


def log_out_everywhere(user: Any) -> int:
    """Ends all sessions of a user, or of a primary key, and gives their number."""
    key = user._meta.pk.value_to_string(user) if hasattr(user, "_meta") else str(user)
    return _bucket().delete_where(INDEX, key)


async def alog_out_everywhere(user: Any) -> int:
    return await sync_to_async(log_out_everywhere)(user)


def _is_storable(key: str | None) -> bool:
    """A cookie may hold anything."""
    return key is not None and key.isascii() and key.isalnum() and len(key) <= 255


class SessionStore(SessionBase):
    def __init__(self, session_key: str | None = None) -> None:
        super().__init__(session_key if _is_storable(session_key) else None)
        #: None once it has been cleared, when all that is stored is to go.
        self._as_stored: dict[str, Any] | None = {}

    def load(self) -> dict[str, Any]:
        key = self.session_key
        if key and (found := _bucket().get(key)):
            self._as_stored = self.decode(found.value)
            if self._fixed_end(self._as_stored) or _bucket().touch(key):
                return self.decode(found.value)
        self._session_key, self._as_stored = None, {}
        return {}

    def clear(self) -> None:
        super().clear()
        self._as_stored = None

    def cycle_key(self) -> None:
        self.keys()
        old = self.session_key
        self.create()
        # In this order, a logout either finds the new key or has deleted the old.
        if old and not self.exists(old):
            self.flush()
        elif old:
            self.delete(old)

    async def acycle_key(self) -> None:
        await sync_to_async(self.cycle_key)()

    def exists(self, session_key: str) -> bool:
        return _is_storable(session_key) and _bucket().get(session_key) is not None

    def create(self) -> None:
        while True:
            self._session_key = self._get_new_session_key()  # type: ignore[attr-defined]
            try:
                self.save(must_create=True)
            except CreateError:
                continue
            self.modified = True
            return

    def save(self, must_create: bool = False) -> None:
        data = self._get_session(no_load=must_create)  # type: ignore[attr-defined]
        if (key := self.session_key) is None:
            return self.create()
        if must_create:
            try:
                if details := self._details(data):
                    _bucket().put(key, self.encode(data), if_absent=True, **details)
            except errors.KeyExists:
                raise CreateError from None
        else:
            self._store_changes(key, data)
        self._as_stored = self.decode(self.encode(data))

    def delete(self, session_key: str | None = None) -> None:
        key = session_key or self.session_key
        if key and _is_storable(key):
            _bucket().delete(key)

    @classmethod
    def clear_expired(cls) -> None:
        """Ebb removes them by itself."""

    def _store_changes(self, key: str, data: dict[str, Any]) -> None:
        """Only this request's, so that concurrent ones lose nothing."""
        old = self._as_stored or {}
        # To ==, 1 is True.
        changed = {
            k: v for k, v in data.items() if k not in old or repr(old[k]) != repr(v)
        }
        removed = old.keys() - data.keys()
        if not changed and not removed and self._as_stored is not None:
            return
        while found := _bucket().get(key):
            stored = {} if self._as_stored is None else self.decode(found.value)
            merged = {k: v for k, v in stored.items() if k not in removed} | changed
            if (details := self._details(merged)) is None:
                return self.delete(key)
            with contextlib.suppress(errors.Modified):
                return _bucket().put(
                    key, self.encode(merged), replacing=found, **details
                )
        raise UpdateError

    def _fixed_end(self, data: dict[str, Any]) -> datetime | None:
        expiry = data.get("_session_expiry")
        if not isinstance(expiry, str | datetime):
            return None
        end = self.get_expiry_date(expiry=expiry)
        return end if timezone.is_aware(end) else timezone.make_aware(end)

    def _details(self, data: dict[str, Any]) -> Details | None:
        """None if the session has ended."""
        indexes = {INDEX: str(data[USER_KEY])} if USER_KEY in data else {}
        if end := self._fixed_end(data):
            is_ahead = end > datetime.now(UTC) + IN_FLIGHT
            return Details(indexes=indexes, expires_at=end) if is_ahead else None
        age = self.get_expiry_age(expiry=data.get("_session_expiry"))
        return Details(indexes=indexes, ttl=timedelta(seconds=age)) if age > 0 else None
