"""Time `autopar plan` for a model of Llama 3 70B's shape: by layers, by ranks, with the search, as a pipeline.

Each case is a fresh process, imports included. The plans are simulated for H100s; nothing here needs a GPU.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

CONFIG = {
    "model_type": "llama",
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 8192,
}
BATCH = "--batch 1 --length 4096 --compute-dtype bf16"
FIXED = f"{BATCH} --zero 3 --recompute full"
PIPELINE = "--batch 8 --length 2048 --pipeline 16 --microbatches 128 --schedule DualPipeV"
#: Layers, ranks, flags, and the most seconds allowed.
CASES = {
    "8-layers": (8, 1024, FIXED, 60),
    "70b": (80, 1024, FIXED, 60),
    "70b-2-ranks": (80, 2, FIXED, 60),
    "70b-128k-tokens": (80, 1024, FIXED.replace("4096", "131072"), 60),
    "70b-search": (80, 1024, f"{BATCH} --auto", 120),
    "70b-pipeline": (80, 16, PIPELINE, 90),
}
MOST_GIB = 2


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--case", choices=CASES, action="append", help="default: all")
    missed = False
    for name in parser.parse_args().case or CASES:
        layers, ranks, flags, most = CASES[name]
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "config.json").write_text(json.dumps(CONFIG | {"num_hidden_layers": layers}))
            options = f"--ranks {ranks} --hardware h100 --json {flags}"
            started = time.perf_counter()
            command = [sys.executable, "-m", "autopar", "plan", f"hf:{folder}", *options.split()]
            with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
                output = process.stdout.read()
                _, status, usage = os.wait4(process.pid, 0)
        if status:
            return 1
        seconds, gib, report = time.perf_counter() - started, usage.ru_maxrss / 2**20, json.loads(output)
        missed |= seconds > most or gib > MOST_GIB
        print(f"{name}: {seconds:.1f} s ({usage.ru_utime + usage.ru_stime:.1f} s of CPU), {gib:.2f} GiB")
        print(
            f"  simulated: {report['step_seconds']:.2f} s a step in {report['peak_bytes'] / 2**30:.1f} GiB", flush=True
        )
        if "runners_up" in report:
            print(f"  the best of {report['simulated']}: {report['strategy']}")
    return missed


if __name__ == "__main__":
    sys.exit(main())
