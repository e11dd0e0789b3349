"""Web sessions that expire 30 minutes after their last use."""

import secrets
import sys
from datetime import timedelta

import grpc
from ebb.v1 import buckets_pb2, buckets_pb2_grpc, key_value_pb2_grpc
from ebb.v1 import key_value_pb2 as kv

TYPE, BUCKET = "sessions", "web"
TIMEOUT = 10


class Sessions:
    def __init__(self, channel: grpc.Channel) -> None:
        self.store = key_value_pb2_grpc.KeyValueStub(channel)
        props = buckets_pb2.Props(
            backend_object_ttl=timedelta(minutes=30), allow_mult=False
        )
        request = buckets_pb2.CreateTypeRequest(bucket_type=TYPE, props=props)
        try:
            buckets_pb2_grpc.BucketsStub(channel).CreateType(request, TIMEOUT)
        except grpc.RpcError as error:
            if error.code() != grpc.StatusCode.ALREADY_EXISTS:
                raise

    def log_in(self, user: str) -> str:
        key = secrets.token_urlsafe()
        request = kv.PutRequest(
            bucket_type=TYPE, bucket=BUCKET, key=key, value=user.encode()
        )
        self.store.Put(request, TIMEOUT)
        return key

    def user(self, key: str) -> str | None:
        """Whose session it is, if it is live. Using it restarts its 30 minutes."""
        get = kv.GetRequest(bucket_type=TYPE, bucket=BUCKET, key=key, touch=True)
        got: kv.GetResponse = self.store.Get(get, TIMEOUT)
        return got.siblings[0].value.decode() if got.found else None

    def log_out(self, key: str) -> None:
        request = kv.DeleteRequest(bucket_type=TYPE, bucket=BUCKET, key=key)
        self.store.Delete(request, TIMEOUT)


def main(endpoint: str = "127.0.0.1:7700") -> None:
    with grpc.insecure_channel(endpoint) as channel:
        sessions = Sessions(channel)
        key = sessions.log_in("alice")
        print("logged in:", sessions.user(key))
        sessions.log_out(key)
        print("logged out:", sessions.user(key))


if __name__ == "__main__":
    main(*sys.argv[1:])
