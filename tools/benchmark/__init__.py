"""What the benchmarks share.

`links`, `launch`, `workloads`, `contenders`, `rounds`, `targets` and `report` run in the directing process and do not
import torch, so that the fork server alone pays for it. `trainers`, `pipelining`, `tensor_parallel`, `probes` and
`session` run on ranks.
"""


class BenchmarkError(Exception):
    """Something that the person who runs a benchmark can put right."""
