"""Times cuDNN's attention, through PyTorch, on the decode workloads and by the method of gpu_kernels.cc.

cuDNN gets contiguous K and V. It has no ragged batch here, so `skew` is two calls, and `mtp3` is unmasked.
"""

import json
import math
import statistics
import sys
from dataclasses import dataclass

import torch

HEAD_DIM = 128
ROTATION_BYTES = 300_000_000
MIN_LAUNCHES = 10
REPLAYS = 21


@dataclass(frozen=True)
class Workload:
    sequences: tuple[tuple[int, int], ...]  # How many, of what length.
    queries: int = 1
    heads: int = 32
    kv_heads: int = 8


WORKLOADS = {
    "decode/bf16/1x1k": Workload(((1, 1024),)),
    "decode/bf16/1x8k": Workload(((1, 8192),)),
    "decode/bf16/1x128k": Workload(((1, 131072),)),
    "decode/bf16/8x4k": Workload(((8, 4096),)),
    "decode/bf16/64x4k": Workload(((64, 4096),)),
    "decode/bf16/512x256": Workload(((512, 256),)),
    "decode/bf16/32x32k": Workload(((32, 32768),)),
    "decode/bf16/skew": Workload(((63, 512), (1, 131072))),
    "decode/bf16/mtp3": Workload(((16, 32768),), queries=3, heads=24, kv_heads=4),
}


def random(*shape: int) -> torch.Tensor:
    return torch.randn(*shape, HEAD_DIM, dtype=torch.bfloat16, device="cuda")


def microseconds(workload: Workload) -> float:
    tokens = sum(count * length for count, length in workload.sequences)
    layers = math.ceil(ROTATION_BYTES / (tokens * workload.kv_heads * HEAD_DIM * 4))
    launches = layers * math.ceil(MIN_LAUNCHES / layers)
    inputs = [
        (
            random(launches, count, workload.heads, workload.queries),
            random(layers, 2, count, workload.kv_heads, length),
        )
        for count, length in workload.sequences
    ]

    def launch(index: int) -> None:
        for q, kv in inputs:
            torch.ops.aten._scaled_dot_product_cudnn_attention(q[index], *kv[index % layers], None, True)

    launch(0)
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for index in range(launches):
            launch(index)
    ends = [torch.cuda.Event(enable_timing=True) for _ in range(REPLAYS + 1)]
    for end in ends:
        graph.replay()
        end.record()
    torch.cuda.synchronize()
    return float(
        statistics.median(1e3 * ends[i].elapsed_time(ends[i + 1]) / launches for i in range(REPLAYS))
    )


def main() -> None:
    for name in sys.argv[1:]:
        if name in WORKLOADS:
            row = {"workload": name, "peer": "cuDNN", "peer_us": round(microseconds(WORKLOADS[name]), 2)}
            print(json.dumps(row), flush=True)


if __name__ == "__main__":
    main()
