"""The baseline for the service rows: sharded attention over gRPC as a careful engineer writes it in Python.

It uses grpcio streams of raw bytes, pinned buffers, cuDNN attention inside CUDA graphs and a torch merge. It
does less than shardattn (no paging, no append, no checks, 16-bit partial states), which is in its favour.
Its `split` has a process for each shard, so on one card it pays for the switches between them.
"""

import json
import multiprocessing
import queue
import struct
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent import futures
from functools import cache
from multiprocessing.connection import Connection
from typing import Any

import grpc
import numpy as np
import torch

QUERY_HEADS, KV_HEADS, HEAD_DIM = 32, 8, 128
HEADER = struct.Struct("iiii")  # Sequences, queries of each, cached tokens of each, and padding.
OPTIONS = [
    ("grpc.max_receive_message_length", -1),
    ("grpc.enable_http_proxy", 0),
    ("grpc.use_local_subchannel_pool", 1),
]
WORKLOADS = {
    "1x8k": (1, 1, 8192),
    "16x32k": (16, 1, 32768),
    "64x4k": (64, 1, 4096),
    "chunk-2k-64k": (1, 2048, 65536),
}
CLIENTS_ROW = "service/clients/64x4k"
CLIENT_PROCESSES, CLIENTS_IN_EACH = 8, 8

Handler = Callable[[bytes], bytes]
capturing = threading.Lock()


class Link:
    """One long-lived bidirectional stream."""

    def __init__(self, port: int) -> None:
        self._channel = grpc.insecure_channel(f"127.0.0.1:{port}", OPTIONS)
        self._outbox: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._inbox: Iterator[bytes] = self._channel.stream_stream("/a/S")(iter(self._outbox.get, None))

    def send(self, message: bytes) -> None:
        self._outbox.put(message)

    def receive(self) -> bytes:
        return next(self._inbox)

    def call(self, message: bytes) -> bytes:
        self.send(message)
        return self.receive()


def shard(shard_count: int) -> Handler:
    """Attends over one shard's share of the cache. Replies with O, then LSE unless it holds everything."""
    stream = torch.cuda.Stream()

    @cache
    def capture(sequences: int, queries: int, tokens: int) -> tuple[torch.cuda.CUDAGraph, Any, Any, object]:
        rows = sequences * queries * QUERY_HEADS
        size = rows * HEAD_DIM * 2
        kv = torch.randn(
            2, sequences, KV_HEADS, tokens // shard_count, HEAD_DIM, dtype=torch.bfloat16, device="cuda"
        )
        request = torch.zeros(size, dtype=torch.uint8, pin_memory=True)
        reply = torch.zeros(size + rows * 4, dtype=torch.uint8, pin_memory=True)

        def step() -> None:
            q = (
                request.cuda(non_blocking=True)
                .view(torch.bfloat16)
                .view(sequences, queries, QUERY_HEADS, HEAD_DIM)
            )
            o, lse, *_ = torch.ops.aten._scaled_dot_product_cudnn_attention(
                q.transpose(1, 2), kv[0], kv[1], None, True
            )
            reply[:size].copy_(o.transpose(1, 2).reshape(-1).view(torch.uint8), non_blocking=True)
            if shard_count > 1:
                reply[size:].copy_(lse.transpose(1, 2).reshape(-1).view(torch.uint8), non_blocking=True)

        graph = torch.cuda.CUDAGraph()
        with capturing:
            step()
            torch.cuda.synchronize()
            with torch.cuda.graph(graph, capture_error_mode="thread_local"):
                step()
        return graph, request.numpy(), reply.numpy()[: None if shard_count > 1 else size], kv

    def handle(message: bytes) -> bytes:
        graph, request, reply, _ = capture(*HEADER.unpack_from(message)[:3])
        request[:] = np.frombuffer(message, np.uint8, offset=HEADER.size)
        with torch.cuda.stream(stream):
            graph.replay()
        stream.synchronize()
        return bytes(reply.data)

    return handle


def merger(*ports: int) -> Handler:
    """Fans a request out to two shards and merges on the CPU, which spares the card a third process."""
    links = [Link(port) for port in ports]

    def handle(message: bytes) -> bytes:
        size = len(message) - HEADER.size
        for link in links:
            link.send(message)
        replies = [link.receive() for link in links]
        a, b = (
            torch.frombuffer(r, dtype=torch.bfloat16, count=size // 2).view(-1, HEAD_DIM) for r in replies
        )
        lse_a, lse_b = (torch.frombuffer(r, dtype=torch.float32, offset=size) for r in replies)
        weight = torch.sigmoid(lse_b - lse_a).to(torch.bfloat16)[:, None]
        return bytes(torch.lerp(a, b, weight).view(torch.uint8).numpy().data)

    return handle


def serve(parent: Connection, role: Callable[..., Handler]) -> None:
    """Takes the role's arguments from the parent and answers with its port. Each stream gets a handler."""
    torch.set_num_threads(4)
    arguments = parent.recv()
    method = grpc.stream_stream_rpc_method_handler(lambda requests, _: map(role(*arguments), requests))
    server = grpc.server(futures.ThreadPoolExecutor(2 * CLIENT_PROCESSES * CLIENTS_IN_EACH), options=OPTIONS)
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("a", {"S": method})])
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    parent.send(port)
    server.wait_for_termination(600)


def request(sequences: int, queries: int, tokens: int) -> bytes:
    q = torch.randn(sequences * queries * QUERY_HEADS * HEAD_DIM, dtype=torch.bfloat16)
    return HEADER.pack(sequences, queries, tokens, 0) + bytes(q.view(torch.uint8).numpy().data)


def clients(parent: Connection) -> None:
    """Connects when it is given a port, and calls for a second when it is given the word."""
    port = parent.recv()
    message = request(1, 1, 4096)
    links = [Link(port) for _ in range(CLIENTS_IN_EACH)]
    parent.send([len(link.call(message)) for link in links])
    parent.recv()
    end = time.perf_counter() + 1

    def count_calls(link: Link) -> int:
        return sum(1 for _ in iter(lambda: bool(link.call(message)) and time.perf_counter() < end, False))

    parent.send(sum(futures.ThreadPoolExecutor(len(links)).map(count_calls, links)))


def spawn(target: Callable[..., None], *arguments: object) -> Connection:
    context = multiprocessing.get_context("fork")  # All are forked before gRPC or CUDA starts.
    ours, theirs = context.Pipe()
    context.Process(target=target, args=(theirs, *arguments), daemon=True).start()
    theirs.close()
    return ours


def ask(child: Connection, message: object) -> Any:
    child.send(message)
    return child.recv()


def report(name: str, us: float, **more: float) -> None:
    print(
        json.dumps({"workload": name, "peer": "Python baseline", "peer_us": round(us, 1), **more}), flush=True
    )


def measure(layout: str, link: Link, wanted: list[str]) -> None:
    for name, shape in WORKLOADS.items():
        if f"service/{layout}/{name}" not in wanted:
            continue
        message = request(*shape)
        times = []
        for _ in range(500 if shape[1] == 1 else 25):
            start = time.perf_counter()
            link.call(message)
            times.append((time.perf_counter() - start) * 1e6)
        p50, p99 = np.percentile(times[5:], [50, 99])
        report(f"service/{layout}/{name}", p50, peer_p99_us=round(p99, 1))


def main() -> None:
    wanted = sys.argv[1:]
    whole, *halves = (spawn(serve, shard) for _ in range(3))
    merge = spawn(serve, merger)
    callers = [spawn(clients) for _ in range(CLIENT_PROCESSES)]

    measure("split", Link(ask(merge, [ask(half, [2]) for half in halves])), wanted)
    port = ask(whole, [1])
    measure("single", Link(port), wanted)
    if CLIENTS_ROW in wanted:
        for caller in callers:
            ask(caller, port)
        for caller in callers:
            caller.send("go")
        report(CLIENTS_ROW, 1e6 / sum(caller.recv() for caller in callers))


if __name__ == "__main__":
    main()
