"""Runs against the cluster at EBB_ENDPOINT, whose error reasons are EBB_REASONS."""

import asyncio
import os
import socket
import unittest
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import grpc
from ebb.v1 import aae_fold_pb2 as fold
from ebb.v1 import buckets_pb2 as buckets
from ebb.v1 import feeds_pb2 as feeds
from ebb.v1 import jobs_pb2 as jobs
from ebb.v1 import key_value_pb2 as kv
from ebb.v1.key_value_pb2_grpc import KeyValueStub
from lossy import Forward, lossy

import ebb
from ebb import errors

GATEWAYS = os.environ["EBB_ENDPOINT"].split(",")
HOUR = timedelta(hours=1)


class Case(unittest.TestCase):
    def setUp(self) -> None:
        self.client = self.enterContext(ebb.connect(GATEWAYS))
        self.name = self._testMethodName
        self.bucket = self.client.bucket(self.name, ebb.JSON)


class Objects(Case):
    def test_a_value_comes_back_with_its_details(self) -> None:
        self.assertIsNone(self.bucket.get("k"))
        self.assertFalse(self.bucket.touch("k"))
        indexes = {"user": ["u1"], "size": [-7, 0]}
        self.bucket.put("k", {"é": 1}, indexes=indexes, metadata={"a": "b"}, ttl=HOUR)
        self.assertEqual(self.bucket.update("k", lambda it: it | {"n": 2})["n"], 2)
        found = self.bucket.get("k", touch=True)
        self.assertEqual(found.value, {"é": 1, "n": 2})
        self.assertEqual((found.indexes, found.metadata), (indexes, {"a": "b"}))
        self.assertEqual(found.content_type, "application/json")
        self.assertEqual(found.expires_at - found.last_modified, HOUR)

    def test_nothing_that_was_read_before_a_delete_brings_the_key_back(self) -> None:
        self.bucket.put("k", 1)
        found = self.bucket.get("k")
        self.assertIsNone(
            self.bucket.update("k", lambda n: self.bucket.delete("k") or n)
        )
        with self.assertRaises(errors.Modified):
            self.bucket.put("k", 2, replacing=found)
        with self.assertRaises(errors.Modified):
            self.bucket.put("k", 2, replacing=self.bucket.get("k"))
        self.assertIsNone(self.bucket.get("k"))

    def test_a_fixed_end_stays_and_one_that_has_passed_is_refused(self) -> None:
        end = datetime.now(UTC) + HOUR
        self.bucket.put("k", 1, expires_at=end)
        self.bucket.update("k", lambda n: n + 1)
        with self.assertRaises(errors.InvalidArgument):
            self.bucket.put("k", 3, expires_at=end - 2 * HOUR)
        with self.assertRaises(errors.BatchFailed):
            self.bucket.put_many({"k": 3}, expires_at=end - 2 * HOUR)
        found = self.bucket.get("k")
        self.assertEqual((found.value, found.expires_at, found.metadata), (2, end, {}))

    def test_conditions(self) -> None:
        self.bucket.put("k", 1, if_absent=True)
        with self.assertRaises(errors.KeyExists) as refused:
            self.bucket.put("k", 1, if_absent=True)
        self.assertFalse(refused.exception.may_have_applied)
        self.bucket.put("k", 2, replacing=self.bucket.get("k"))
        self.assertEqual(self.bucket.get("k").value, 2)

    def test_siblings_are_resolved(self) -> None:
        create = buckets.CreateTypeRequest(bucket_type="siblings")
        self.client.call(create, buckets.CreateTypeResponse)
        self.name = "siblings/b"
        self.bucket = self.client.bucket(self.name, ebb.JSON)
        for item in "ab":
            self.bucket.put("k", [item], indexes={"item": item})
        self.assertEqual(self.bucket.get("k").value, ["b"])
        merged = self.client.bucket(
            self.name, ebb.JSON, resolve=lambda all: all[0] + all[1]
        )
        self.assertEqual(merged.update("k", lambda it: [*it, "c"]), ["a", "b", "c"])
        found = self.bucket.get("k")
        self.assertEqual(len(found.response.siblings), 1)
        self.assertEqual(found.indexes, {"item": ["a", "b"]})

    def test_threads_lose_no_update(self) -> None:
        self.bucket.put("k", 0)
        with ThreadPoolExecutor(8) as pool:
            counts = pool.map(
                lambda _: self.bucket.update("k", lambda n: n + 1), range(80)
            )
        self.assertEqual(sorted(counts), list(range(1, 81)))

    def test_batches_and_listings_pass_every_limit_of_one_call(self) -> None:
        keys = [f"k{number:04}" for number in range(2500)]
        self.bucket.put_many(
            (key, n, {"indexes": {"n": n % 2}}) for n, key in enumerate(keys)
        )
        self.assertEqual(self.bucket.get_many([*keys, "none"])["k2499"].value, 2499)
        self.assertEqual(list(self.bucket.query("n", 0)), keys[::2])
        self.assertEqual(list(self.bucket.query("$key", start="k2498")), keys[-2:])
        self.assertEqual(sorted(it.key for it in self.bucket.find_keys()), keys)
        self.assertEqual(self.bucket.delete_where("n", 1), 1250)
        self.assertEqual(self.bucket.stats().total_count, 1250)

        large = self.client.bucket(f"{self.name}-large")
        values = {key: key.encode() * (9 << 20) for key in "abcd"}
        large.put_many(values)
        self.assertTrue(
            {k: it.value for k, it in large.get_many(values).items()} == values
        )

    def test_a_batch_names_the_keys_that_failed(self) -> None:
        with self.assertRaises(errors.BatchFailed) as failed:
            self.bucket.put_many({"k" * 5000: 1, "good": 2})
        self.assertEqual(list(failed.exception.errors), ["k" * 5000])
        self.assertEqual(self.bucket.get("good").value, 2)

    def test_a_job_is_waited_for_and_its_removals_are_in_a_feed(self) -> None:
        create = feeds.CreateFeedRequest(name="f", bucket=self.name)
        while not self.client.call(create, feeds.Feed).started:
            pass
        self.bucket.put_many({"a1": 1, "a2": 2, "b": 3})
        self.assertEqual(self.bucket.erase(key_prefix="a").wait().changed, 2)
        events = self.client.feed("f")
        self.assertEqual({next(events).key, next(events).key}, {"a1", "a2"})
        self.assertNotEqual(list(self.client.feed("f", follow=False)), [])
        self.assertEqual(list(self.client.feed("f", follow=False)), [])

    def test_a_job_that_does_not_end_well_raises(self) -> None:
        self.bucket.put_many({f"k{n}": n for n in range(500)})
        job = self.bucket.erase(key_prefix="k", rate_limit=1)
        self.assertRaises(TimeoutError, job.wait, timeout=0)
        job.cancel()
        self.assertRaisesRegex(errors.JobFailed, "cancelled", job.wait)

    def test_mistakes_are_refused_before_anything_is_sent(self) -> None:
        self.bucket.put("k", 1)
        for mistake in [
            self.bucket.erase,
            lambda: self.bucket.erase(key_prefix=None),
            lambda: self.bucket.erase(prefix="x"),
            lambda: self.bucket.erase(
                modified_before=datetime.now(UTC).replace(tzinfo=None)
            ),
            lambda: self.bucket.delete_where("user", None),
            lambda: self.bucket.delete_many("key"),
            lambda: self.bucket.query("user", None),
            lambda: self.bucket.update("k", lambda n: None),
            lambda: self.bucket.put("k", 2, tll=HOUR),
            lambda: self.client.bucket(self.name).put("k", "text"),
            lambda: ebb.connect("http://localhost"),
        ]:
            self.assertRaises((TypeError, ValueError), mistake)
        self.assertEqual(self.bucket.get("k").value, 1)

    def test_each_reason_has_an_exception(self) -> None:
        self.assertLessEqual(
            set(os.environ["EBB_REASONS"].split()), set(errors.BY_REASON)
        )
        self.assertRaises(errors.UnknownType, self.client.bucket("none/b").get, "k")


class LostAnswers(Case):
    def test_an_update_applies_once_whether_or_not_its_first_try_did(self) -> None:
        def apply_and_race(forward: Forward) -> None:
            forward()
            for _ in range(100):
                self.bucket.update("k", lambda n: n + 10)

        for mishandle, expected in [(apply_and_race, 1001), (lambda _: None, 1)]:
            self.bucket.put("k", 0)
            with lossy(GATEWAYS[0], "Put", mishandle) as gateway:
                bucket = ebb.connect(gateway.address).bucket(self.name, ebb.JSON)
                self.assertEqual(bucket.update("k", lambda n: n + 1), 1)
            self.assertEqual(self.bucket.get("k").value, expected)

    def test_an_update_whose_mark_was_overwritten_is_not_repeated(self) -> None:
        self.bucket.put("k", 0)
        with (
            lossy(
                GATEWAYS[0], "Put", lambda it: (it(), self.bucket.put("k", 7))
            ) as gateway,
            self.assertRaises(errors.NoAnswer) as lost,
        ):
            bucket = ebb.connect(gateway.address).bucket(self.name, ebb.JSON)
            bucket.update("k", lambda n: n + 1)
        self.assertTrue(lost.exception.may_have_applied)
        self.assertEqual(self.bucket.get("k").value, 7)

    def test_a_conditional_put_tells_its_own_try_from_a_rival(self) -> None:
        with lossy(GATEWAYS[0], "Put", lambda forward: forward()) as gateway:
            ebb.connect(gateway.address).bucket(self.name).put(
                "own", b"1", if_absent=True
            )
        with lossy(
            GATEWAYS[0], "Put", lambda _: self.bucket.put("rival", 1)
        ) as gateway:
            bucket = ebb.connect(gateway.address).bucket(self.name)
            self.assertRaises(
                errors.KeyExists, bucket.put, "rival", b"1", if_absent=True
            )

    def test_a_try_that_arrives_late_undoes_nothing(self) -> None:
        held: list[Forward] = []
        with lossy(GATEWAYS[0], "Put", held.append) as gateway:
            ebb.connect(gateway.address).bucket(self.name).put("k", b"1")
            self.bucket.delete("k")
            self.assertRaisesRegex(grpc.RpcError, "nothing was written", held.pop())
        self.assertIsNone(self.bucket.get("k"))
        with lossy(GATEWAYS[0], "Delete", held.append) as gateway:
            ebb.connect(gateway.address).bucket(self.name).delete("k")
            self.bucket.put("k", 2)
            self.assertRaisesRegex(grpc.RpcError, "nothing was written", held.pop())
        self.assertEqual(self.bucket.get("k").value, 2)

    def test_a_job_starts_once(self) -> None:
        with lossy(GATEWAYS[0], "EraseKeys", lambda forward: forward()) as gateway:
            bucket = ebb.connect(gateway.address).bucket(self.name)
            job = bucket.erase(key_prefix="k", reason=self.name)
        pages = self.client.pages(
            jobs.ListJobsRequest(page_size=1), jobs.ListJobsResponse
        )
        started = [
            it.job_id for page in pages for it in page.jobs if it.reason == self.name
        ]
        self.assertEqual((gateway.calls, started), (2, [job.id]))

    def test_what_is_not_safe_to_repeat_is_not_repeated(self) -> None:
        request = buckets.CreateTypeRequest(bucket_type="once")
        with (
            lossy(GATEWAYS[0], "CreateType", lambda forward: forward()) as gateway,
            self.assertRaises(errors.NoAnswer) as lost,
        ):
            ebb.connect(gateway.address).call(request, buckets.CreateTypeResponse)
        self.assertEqual((gateway.calls, lost.exception.may_have_applied), (1, True))

    def test_a_silent_gateway_is_passed_over_and_alone_meets_the_deadline(self) -> None:
        with socket.create_server(("127.0.0.1", 0)) as silent:
            address = f"127.0.0.1:{silent.getsockname()[1]}"
            bucket = ebb.connect([address, GATEWAYS[0]]).bucket(self.name)
            for key in "abc":
                bucket.put(key, b"1")
            with self.assertRaises(errors.DeadlineExceeded) as late:
                ebb.connect(address, timeout=0.2).bucket(self.name).put("k", b"1")
        self.assertFalse(late.exception.may_have_applied)

    def test_the_service_config_repeats_reads_and_no_writes(self) -> None:
        def stub(address: str) -> KeyValueStub:
            options = [("grpc.service_config", ebb.SERVICE_CONFIG)]
            return KeyValueStub(grpc.insecure_channel(address, options))

        with lossy(GATEWAYS[0], "Get", lambda _: None) as gateway:
            stub(gateway.address).Get(kv.GetRequest(bucket=self.name, key="k"))
            self.assertEqual(gateway.calls, 2)
        with lossy(GATEWAYS[0], "Put", lambda _: None) as gateway:
            put = kv.PutRequest(bucket=self.name, key="k")
            self.assertRaises(grpc.RpcError, stub(gateway.address).Put, put)
            self.assertEqual(gateway.calls, 1)


class Asyncio(unittest.IsolatedAsyncioTestCase):
    async def test_it_does_the_same(self) -> None:
        async with ebb.aio.connect(GATEWAYS) as client:
            bucket = client.bucket("asyncio", ebb.JSON)
            await bucket.put_many({f"k{n}": 0 for n in range(1500)}, indexes={"i": 1})
            await asyncio.gather(
                *(bucket.update("k0", lambda n: n + 1) for _ in range(20))
            )
            self.assertEqual((await bucket.get("k0")).value, 20)
            self.assertEqual(len([key async for key in bucket.query("i", 1)]), 1500)
            self.assertEqual(len({it.key async for it in bucket.find_keys()}), 1500)
            job = await bucket.erase(keys=["k0", "k1"])
            self.assertEqual((await job).changed, 2)
            repair = fold.RepairKeysRangeRequest(filter=fold.Filter(bucket="asyncio"))
            self.assertEqual(
                (await (await client.start(repair))).state, jobs.JOB_STATE_DONE
            )
            with self.assertRaises(errors.UnknownType):
                await anext(client.bucket("none/b").find_keys())
