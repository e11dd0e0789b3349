"""Deletes each file whose record has gone. It may be killed at any moment.

Each version of a record names a file of its own, in its metadata `path`.

Usage: remove_files.py GATEWAY FEED DIRECTORY
"""

import sys
import time
from datetime import timedelta
from pathlib import Path

import grpc
from ebb.v1 import feeds_pb2, feeds_pb2_grpc

WAIT = timedelta(seconds=30)
TIMEOUT = 60
PASSING = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED)


def remove_next(feeds: feeds_pb2_grpc.FeedsStub, name: str, directory: Path) -> None:
    # With no cursor, a read begins after the last acknowledgement.
    read = feeds.ReadFeed(feeds_pb2.ReadFeedRequest(name=name, wait=WAIT), TIMEOUT)
    if read.HasField("gap"):
        sys.exit(f"events are missing, as {read.gap.reason}; compare files and records")
    for event in read.events:
        file = (directory / event.metadata.get("path", "")).resolve()
        # An event can come twice, and its path is whatever a client wrote.
        if file.is_relative_to(directory) and file.is_file():
            file.unlink()
    feeds.AckFeed(feeds_pb2.AckFeedRequest(name=name, cursor=read.cursor), TIMEOUT)


def main(gateway: str, name: str, directory: str) -> None:
    feeds = feeds_pb2_grpc.FeedsStub(grpc.insecure_channel(gateway))
    while True:
        try:
            remove_next(feeds, name, Path(directory).resolve())
        except grpc.RpcError as error:
            if error.code() not in PASSING:
                raise
            time.sleep(1)


if __name__ == "__main__":
    main(*sys.argv[1:])
