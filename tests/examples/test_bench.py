"""What `./run bench` does around the benchmark programs."""

import json
import os
import sys
from pathlib import Path

import shardattn


def test_a_peer_that_crashes_is_named_and_our_figures_stay(run, root, tmp_path):
    (tmp_path / "torch.py").write_text("import os; os._exit(3)")
    programs = Path(shardattn.__path__[0]).parents[1] / "bin"
    output = run(
        *(sys.executable, root / "bench/run.py", "--programs", programs),
        *("cpu/decode/bf16/1x1k", "--json", tmp_path / "rows"),
        env=os.environ | {"PYTHONPATH": str(tmp_path)},
    )
    assert "sdpa_peer.py failed with status 3" in output
    row = json.loads((tmp_path / "rows").read_text())
    assert row["workload"] == "cpu/decode/bf16/1x1k"
    assert "peer" not in row
