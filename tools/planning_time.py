"""Time `autopar plan` for a model of Llama 3 70B's shape: by layers, by ranks, with the search, as a pipeline.
Also time the search among all kinds of parallelism, for Llama 405B and DeepSeek-V3.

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

LLAMA = {
    "model_type": "llama",
    "num_hidden_layers": 80,
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 8192,
}
LARGEST = LLAMA | {
    "num_hidden_layers": 126,
    "hidden_size": 16384,
    "intermediate_size": 53248,
    "num_attention_heads": 128,
}
BATCH = "--batch 1 --length 4096 --compute-dtype bf16"
FIXED = f"{BATCH} --zero 3 --recompute full"
PIPELINE = "--batch 8 --length 2048 --pipeline 16 --microbatches 128 --schedule DualPipeV"
ANYTHING = "--auto --quick --pipeline auto --shared-batch auto --compute-dtype bf16 --outputs loss"
#: The config, ranks, flags, and the most seconds allowed.
CASES = {
    "8-layers": (LLAMA | {"num_hidden_layers": 8}, 1024, FIXED, 60),
    "70b": (LLAMA, 1024, FIXED, 60),
    "70b-2-ranks": (LLAMA, 2, FIXED, 60),
    "70b-128k-tokens": (LLAMA, 1024, FIXED.replace("4096", "131072"), 60),
    "70b-search": (LLAMA, 1024, f"{BATCH} --auto", 120),
    "70b-pipeline": (LLAMA, 16, PIPELINE, 90),
    "405b-search": (LARGEST, 16384, f"{ANYTHING} --length 8192 --global-batch {2048 * 8192}", 60),
    "deepseek-search": ({"model_type": "deepseek_v3"}, 2048, f"{ANYTHING} --length 4096 --global-batch {2**26}", 60),
}
MOST_GIB = 2


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--case", choices=CASES, action="append", help="default: all")
    missed = False
    for name in parser.parse_args().case or CASES:
        config, ranks, flags, most = CASES[name]
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "config.json").write_text(json.dumps(config))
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
        needed = report["bound_bytes"] / 2**30
        print(f"  simulated: {report['step_seconds']:.2f} s a step in {needed:.1f} GiB with the reserve", flush=True)
        if "runners_up" in report:
            print(f"  the best of {report['simulated']}: {report['strategy']}")
    return missed


if __name__ == "__main__":
    sys.exit(main())
