"""Uses the example's sessions until standard input ends, and checks every answer.

For each line of input it prints one, once every user has had another session since.
"""

import itertools
import os
import sys
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor

from sessions import Sessions

USERS, WRITERS, ITEMS = 6, 3, 4

sessions = Sessions(os.environ["EBB_ENDPOINT"])
ended: list[str] = []
rounds = [0] * USERS
progress, stop = threading.Condition(), threading.Event()


def fill(key: str, writer: int, items: int) -> list[str]:
    """Gives the items that were acknowledged."""
    added = (f"{writer}.{number}" for number in range(items))
    return list(itertools.takewhile(lambda it: sessions.add_to_cart(key, it), added))


def live(user: int) -> None:
    name = f"user{user}"
    with ThreadPoolExecutor(WRITERS) as pool:
        while not stop.is_set():
            key, other = sessions.log_in(name), sessions.log_in(name)
            writers = [pool.submit(fill, key, it, ITEMS) for it in range(WRITERS)]
            added = sorted(item for it in writers for item in it.result())
            cart = sessions.cart(key)
            assert len(added) == WRITERS * ITEMS and sorted(cart) == added, cart

            racers = [pool.submit(fill, other, it, 1000) for it in range(WRITERS)]
            sessions.cart(other)
            sessions.log_out_everywhere(name)
            for racer in racers:
                racer.result()
            assert (sessions.cart(key), sessions.cart(other)) == (None, None)
            ended.extend([key, other])
            with progress:
                rounds[user] += 1
                progress.notify_all()


def fail(failure: threading.ExceptHookArgs) -> None:
    traceback.print_exception(failure.exc_value)
    os._exit(1)


def await_rounds() -> None:
    with progress:
        before = list(rounds)
        progress.wait_for(lambda: all(map(int.__gt__, rounds, before)))


threading.excepthook = fail
users = [threading.Thread(target=live, args=[user]) for user in range(USERS)]
for thread in users:
    thread.start()
for _ in sys.stdin:
    await_rounds()
    print("served", flush=True)
stop.set()
for thread in users:
    thread.join()
revived = sessions.bucket.get_many(ended)
assert not revived, revived
print(f"{len(ended)} sessions")
