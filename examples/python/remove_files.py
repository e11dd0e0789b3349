"""Deletes each file whose record has gone. It may be killed at any moment.

Each version of a record names a file of its own, in its metadata `path`.

Usage: remove_files.py GATEWAYS FEED DIRECTORY
"""

import sys
from pathlib import Path

import ebb


def main(gateways: str, feed: str, directory: str) -> None:
    root = Path(directory).resolve()
    for event in ebb.connect(gateways, timeout=3600).feed(feed):
        file = (root / event.metadata.get("path", "")).resolve()
        # An event can come twice, and its path is whatever a client wrote.
        if file.is_relative_to(root) and file.is_file():
            file.unlink()


if __name__ == "__main__":
    main(*sys.argv[1:])
