"""Talks to a gRPC method that echoes a stream, and prints the echoes, status and trailers."""

import queue
import sys

import grpc


def as_bytes(message: bytes) -> bytes:
    return message


outbox: queue.Queue[bytes | None] = queue.Queue()
with grpc.secure_channel(sys.argv[1], grpc.ssl_channel_credentials()) as channel:
    method = channel.stream_stream(sys.argv[2], as_bytes, as_bytes)
    call = method(iter(outbox.get, None), timeout=50)
    later = iter([b"two.", None])
    outbox.put(b"one.")
    try:
        for echo in call:
            print(echo.decode())
            outbox.put(next(later))
    except grpc.RpcError:
        outbox.put(None)
    print(call.code().name, call.details())
    for name, value in call.trailing_metadata():
        print(f"{name}: {value!s}")
