"""Runs the benchmarks, and their peers where PyTorch and grpcio are installed. `./run bench` starts it."""

import argparse
import importlib.util
import json
import math
import subprocess
import sys
from pathlib import Path
from typing import Any

Row = dict[str, Any]
HERE = Path(__file__).parent

# The kernel peers' scripts, and the modules that each needs.
CPU_PEERS = {"sdpa_peer.py": ["torch"]}
GPU_PEERS = {"cudnn_peer.py": ["torch"], "flashinfer_peer.py": ["torch", "flashinfer"]}

# Rows that are measured against one of our own kernel rows.
KERNEL_ALONE = {
    "service/single-shm/64x4k": "decode/bf16/64x4k",
    "service/split-shm/64x4k": "decode/bf16/64x4k",
    "service/single-shm/chunk-2k-64k": "prefill/bf16/chunk-2k-64k",
    "service/split-shm/chunk-2k-64k": "prefill/bf16/chunk-2k-64k",
    "service/ranks/8x1m": "decode/bf16/rank-1m",
}


def parse(lines: str) -> dict[str, Row]:
    return {row["workload"]: row for row in map(json.loads, lines.splitlines())}


def rows_of(program: Path, pattern: str) -> dict[str, Row]:
    result = subprocess.run([program, pattern], stdout=subprocess.PIPE, text=True, check=False)
    if result.returncode != 0:
        raise SystemExit(f"{program} failed with status {result.returncode}")
    return parse(result.stdout)


def peer_rows(script: str, modules: list[str], *arguments: str, given: str = "") -> dict[str, Row]:
    missing = [module for module in modules if importlib.util.find_spec(module) is None]
    if missing:
        print(f"{script} is skipped: it needs the modules {', '.join(missing)}", file=sys.stderr)
        return {}
    command: list[str | Path] = [sys.executable, "-W", "ignore", HERE / script, *arguments]
    result = subprocess.run(command, input=given, stdout=subprocess.PIPE, text=True, check=False)
    if result.returncode != 0:
        print(f"{script} failed with status {result.returncode}, so rows lack that peer", file=sys.stderr)
        return {}
    return parse(result.stdout)


def with_peers(rows: dict[str, Row], peers: dict[str, list[str]]) -> dict[str, Row]:
    """Lists every peer's time under "peers", and makes the fastest the row's own peer."""
    shapes = "".join(json.dumps(row) + "\n" for name, row in rows.items() if "deterministic/" not in name)
    for script, modules in peers.items() if shapes else ():
        for name, peer in peer_rows(script, modules, given=shapes).items():
            row = rows[name]
            row.setdefault("peers", []).append({key: peer[key] for key in peer if key != "workload"})
            if peer["peer_us"] < row.get("peer_us", math.inf):
                row |= {"peer": peer["peer"], "peer_us": peer["peer_us"]}
    return rows


def measure(programs: Path, pattern: str, on_gpu: bool) -> list[Row]:
    kernels = programs / "gpu-kernels-bench"
    rows = with_peers(rows_of(kernels, pattern), GPU_PEERS) if on_gpu else {}
    rows |= with_peers(rows_of(programs / "cpu-kernels-bench", pattern), CPU_PEERS)
    rows |= rows_of(programs / "service-bench", pattern) | rows_of(programs / "sequences-bench", pattern)
    if not on_gpu:
        return list(rows.values())

    for name, kernel in KERNEL_ALONE.items():
        if name in rows:
            alone = rows.get(kernel) or rows_of(kernels, kernel)[kernel]
            rows[name] |= {"peer": "our kernel alone", "peer_us": alone["us"]}
    if names := [name for name in rows if name.startswith("service/")]:
        for name, peer in peer_rows("baseline_service.py", ["torch", "grpc", "numpy"], *names).items():
            rows[name] |= peer
    return list(rows.values())


def badness(row: Row) -> float:
    """Over 1 if a row is 10% behind a peer, or takes over 50 us at under 60% of its roofline."""
    behind_roofline = min(row["us"] / 50, 0.6 * row["us"] / max(row["floor_us"], 0.1))
    return float(max(row["us"] / (1.1 * row.get("peer_us", math.inf)), behind_roofline))


def describe(shape: Row) -> str:
    sequences = "+".join(f"{count}x{length}" for count, length in shape["sequences"])
    variants = [f"{name}={shape[name]}" for name in ("window", "softcap") if shape[name]]
    variants += [name for name in ("alibi", "sinks") if shape[name]]
    sizes = "{kv_format} q{queries} h{heads}/{kv_heads} d{head_dim}/{value_dim}".format(**shape)
    return " ".join([sizes, sequences, *variants])


def show(rows: list[Row]) -> None:
    """The named rows in their order, and then the random ones, worst first."""
    drawn = [row for row in rows if row["workload"].startswith("random/")]
    print("workload".ljust(43) + "us     p99 us     error roofline    peer us  ratio  peer")
    for row in [row for row in rows if row not in drawn] + sorted(drawn, key=badness, reverse=True):
        line = f"{row['workload']:34}{row['us']:11.1f}{row.get('p99_us', ''):>11}"
        line += " " * 10 if row["error"] is None else f"{row['error']:10.1e}"
        line += f"{row['floor_us'] / row['us']:9.0%}" if "floor_us" in row else " " * 9
        if "peer" in row:
            line += f"{row['peer_us']:11.1f}{row['peer_us'] / row['us']:7.2f}  {row['peer']}"
        for peer in row.get("peers", []):
            if peer.get("peer_no_lse_us", math.inf) < row["peer_us"]:
                line += f" ({peer['peer']} without the LSE: {peer['peer_no_lse_us']:.1f})"
        if "gb_per_s" in row:
            line += f"{row['gb_per_s']:11.1f} GB/s"
        if row in drawn:
            line += f"  [{describe(row['shape'])}]"
        print(line.rstrip())


def main() -> None:
    parser = argparse.ArgumentParser(prog="./run bench", description=__doc__)
    parser.add_argument(
        "filter",
        nargs="?",
        default="",
        help="run only the workloads whose names contain this, or one of A,B; random/SEED draws 300 new ones",
    )
    parser.add_argument(
        "--json", type=argparse.FileType("a"), metavar="FILE", help="also write one object a line"
    )
    parser.add_argument("--programs", type=Path, required=True, help=argparse.SUPPRESS)
    parser.add_argument("--gpu", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    rows = measure(arguments.programs, arguments.filter, arguments.gpu)
    if not rows:
        raise SystemExit(f"no workload that this machine can run has {arguments.filter!r} in its name")
    show(rows)
    if arguments.json:
        arguments.json.truncate(0)  # Only now, so that a failed run keeps the earlier figures.
        arguments.json.writelines(json.dumps(row) + "\n" for row in rows)


if __name__ == "__main__":
    main()
