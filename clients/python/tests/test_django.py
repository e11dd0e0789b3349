"""Django's own tests of a session backend, and what Ebb's adds.

The cluster is at EBB_ENDPOINT, and the path has the `tests` of Django's source.
"""

import os
from datetime import timedelta

import django
from django.conf import settings

settings.configure(
    SECRET_KEY="for tests",
    INSTALLED_APPS=["django.contrib.sessions", "sessions_tests"],
    SESSION_ENGINE="ebb.django",
    EBB_SESSIONS={"addresses": os.environ["EBB_ENDPOINT"], "bucket": "django"},
)
django.setup()

from django.contrib.auth import SESSION_KEY as USER
from django.contrib.sessions.backends.base import UpdateError
from django.test import SimpleTestCase
from django.utils import timezone
from sessions_tests import tests as of_django

import ebb
from ebb.django import SessionStore, log_out_everywhere

BUCKET = ebb.connect(os.environ["EBB_ENDPOINT"]).bucket("django")


class OfDjango(of_django.SessionTestsMixin, SimpleTestCase):
    backend = SessionStore


def logged_in(user: str) -> str:
    session = SessionStore()
    session.create()
    session[USER] = user
    session.save()
    return session.session_key


class OfEbb(SimpleTestCase):
    def test_a_read_slides_the_expiry_unless_that_is_a_date(self) -> None:
        key = logged_in("slider")
        first = BUCKET.get(key)
        age = timedelta(seconds=settings.SESSION_COOKIE_AGE)
        self.assertEqual(first.expires_at - first.last_modified, age)
        session = SessionStore(key)
        self.assertEqual(session[USER], "slider")
        self.assertGreater(BUCKET.get(key).expires_at, first.expires_at)

        end = timezone.now() + timedelta(hours=1)
        session.set_expiry(end)
        session.save()
        self.assertEqual(SessionStore(key)[USER], "slider")
        self.assertEqual(BUCKET.get(key).expires_at, end)

    def test_concurrent_requests_keep_each_others_changes(self) -> None:
        key = logged_in("busy")
        one, other = SessionStore(key), SessionStore(key)
        one["a"], other["b"] = 1, [2]
        one.save()
        other.save()
        other["b"].append(3)
        other.save()
        self.assertEqual(SessionStore(key).load(), {USER: "busy", "a": 1, "b": [2, 3]})

    def test_a_user_is_logged_out_everywhere_for_good(self) -> None:
        keys, bystander = [logged_in("7"), logged_in("7")], logged_in("77")
        in_flight = SessionStore(keys[0])
        in_flight["cart"] = 1
        in_flight.save()
        in_flight["cart"] = 2
        self.assertEqual(log_out_everywhere(7), 2)
        self.assertRaises(UpdateError, in_flight.save)
        self.assertEqual([SessionStore(key).load() for key in keys], [{}, {}])
        self.assertEqual(SessionStore(bystander)[USER], "77")

    def test_a_new_key_does_not_outlive_a_logout(self) -> None:
        session = SessionStore(logged_in("cycling"))
        session.cycle_key()
        self.assertEqual(SessionStore(session.session_key)[USER], "cycling")
        log_out_everywhere("cycling")
        session.cycle_key()
        self.assertNotIn(USER, session)
        self.assertEqual(list(BUCKET.query("user", "cycling")), [])

    def test_the_stored_expiry_is_that_of_the_merged_session(self) -> None:
        key = logged_in("brief")
        one, other = SessionStore(key), SessionStore(key)
        other["n"] = 1
        one.set_expiry(300)
        one.save()
        other.save()
        other["n"] = True
        other.save()
        found = BUCKET.get(key)
        self.assertEqual((found.expires_at - found.last_modified).seconds, 300)
        self.assertIs(SessionStore(key)["n"], True)

    def test_a_session_is_cleared_unread(self) -> None:
        session = SessionStore(logged_in("cleared"))
        session.clear()
        session.save()
        self.assertEqual(SessionStore(session.session_key).load(), {})

    def test_any_cookie_is_at_worst_no_session(self) -> None:
        for cookie in ["x" * 5000, "nul\0in the middle", "\udcff" * 9]:
            self.assertEqual(SessionStore(cookie).load(), {})
