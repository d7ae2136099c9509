"""Times PyTorch's attention on the CPU, on the workloads that it reads from stdin (see peer.py).

It gets contiguous bf16 K and V, whatever our cache's format, and as many threads as we take.
"""

import os
import statistics
import time
from functools import partial
from typing import Any

import peer
import torch
from peer import Attention, Contest, Launch, Merge, State, UnsupportedError

MIN_SECONDS = 0.4


def microseconds(launch: Launch, launches: int) -> float:
    times: list[float] = []
    while len(times) < launches or sum(times) < MIN_SECONDS:
        start = time.perf_counter()
        launch(len(times))
        times.append(time.perf_counter() - start)
    return 1e6 * statistics.median(times)


def prepare(shape: Attention | Merge) -> Contest:
    if isinstance(shape, Merge) or not shape.plain or len(shape.sequences) > 1:
        raise UnsupportedError("PyTorch is timed only on plain attention over sequences of one length")
    ((count, length),) = shape.sequences
    if shape.queries not in (1, length):
        raise UnsupportedError("PyTorch aligns its causal mask with the first key only")
    layers, launches = shape.rotation(bytes_per_value=2)
    q = torch.randn(count, shape.heads, shape.queries, shape.head_dim, dtype=torch.bfloat16)
    kv = torch.randn(2, 1, count, shape.kv_heads, length, shape.head_dim, dtype=torch.bfloat16)
    k, v = kv.repeat(1, layers, 1, 1, 1, 1)

    def plan(heads: int) -> Launch:
        # What scaled_dot_product_attention calls, with the LSE that it drops.
        return lambda index: torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
            q.view(count, heads, -1, shape.head_dim),
            k[index % layers],
            v[index % layers],
            is_causal=shape.queries > 1,
        )

    def read(result: Any) -> State:
        rows = (count, shape.heads, shape.queries)
        out, lse = result[0].reshape(*rows, shape.head_dim), result[1].reshape(rows)
        return State(peer.tokens_first([out]), peer.tokens_first([lse]))

    views = {"plain": shape.heads} | ({"heads as queries": shape.kv_heads} if shape.queries == 1 else {})
    return Contest(
        peer="PyTorch bf16",
        launches=launches,
        backends={name: partial(plan, heads) for name, heads in views.items()},
        read=read,
        expected=peer.sample_attention(shape, peer.tokens_first([q]), lambda i: (k[0, i], v[0, i])),
        microseconds=microseconds,
    )


if __name__ == "__main__":
    torch.set_num_threads(len(os.sched_getaffinity(0)))
    peer.serve(prepare)
