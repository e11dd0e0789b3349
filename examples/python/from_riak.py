"""Writes a Riak bucket's objects as rows for `ebb import`.

Usage: from_riak.py URL TYPE BUCKET
"""

import base64
import json
import sys
from collections.abc import Iterator
from email.message import Message
from email.parser import BytesHeaderParser
from http.client import HTTPConnection, HTTPSConnection
from urllib.parse import quote, urlsplit

META = "x-riak-meta-"
INDEX = "x-riak-index-"


def get(url: str, path: str) -> tuple[int, Message, bytes]:
    server = urlsplit(url)
    connect = HTTPSConnection if server.scheme == "https" else HTTPConnection
    connection = connect(server.netloc, timeout=600)
    connection.request("GET", path, headers={"Accept": "multipart/mixed, */*;q=0.9"})
    with connection.getresponse() as response:
        return response.status, response.headers, response.read()


def keys(url: str, bucket: str) -> Iterator[str]:
    status, _, body = get(url, f"{bucket}/keys?keys=stream")
    text, at = body.decode().strip(), 0
    while at < len(text) and status == 200:
        chunk, at = json.JSONDecoder().raw_decode(text, at)
        if "error" in chunk:
            sys.exit(f"the list of keys is incomplete: {chunk['error']}")
        yield from chunk["keys"]
    if status != 200:
        sys.exit(f"cannot list the keys: {status} {text}")


def siblings(status: int, headers: Message, body: bytes) -> list[tuple[Message, bytes]]:
    if status != 300:
        return [(headers, body)]
    # A mail parser would rewrite a value that is itself a message.
    parts = body.split(f"\r\n--{headers.get_boundary()}".encode())[1:-1]
    halves = (part.lstrip().partition(b"\r\n\r\n") for part in parts)
    return [(BytesHeaderParser().parsebytes(head), value) for head, _, value in halves]


def row(key: str, headers: Message, value: bytes) -> dict[str, object]:
    metadata: dict[str, str] = {}
    indexes: list[tuple[str, int | str]] = []
    for spelt, raw in headers.raw_items():
        name = spelt.lower()
        text = raw.encode("latin-1", "surrogateescape").decode()
        if name.startswith(META) or name == "content-encoding":
            metadata[name.removeprefix(META)] = text
        elif name.startswith(INDEX):
            for term in text.split(", "):
                number = name.endswith("_int")
                indexes.append(
                    (name.removeprefix(INDEX), int(term) if number else term)
                )
    return {
        "$ebb": 1,
        "key": key,
        "value_base64": base64.b64encode(value).decode(),
        "content_type": headers.get("Content-Type", ""),
        "metadata": metadata,
        "indexes": indexes,
        "last_modified": headers["Last-Modified"],
    }


def main(url: str, bucket_type: str, name: str) -> None:
    bucket = f"/types/{quote(bucket_type, safe='')}/buckets/{quote(name, safe='')}"
    for key in keys(url, bucket):
        status, headers, body = get(url, f"{bucket}/keys/{quote(key, safe='')}")
        # Riak lists deleted keys too.
        if status == 404:
            continue
        if status not in (200, 300):
            sys.exit(f"cannot read {key!r}: {status}")
        for own, value in siblings(status, headers, body):
            if "X-Riak-Deleted" not in own:
                print(json.dumps(row(key, own, value)))


if __name__ == "__main__":
    main(*sys.argv[1:])
