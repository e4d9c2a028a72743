"""Holds folded runs against `--full` over a seeded spread, and prints the figures in docs/performance.md.

python benchmarks/folding.py
"""

import random
import tempfile
from pathlib import Path
from typing import Any

import yaml

import cannsim_perf

CASES = 60
Scenario = dict[str, Any]


def tensor(*shape: int, dtype: str = "fp16") -> dict[str, Any]:
    return {"shape": list(shape), "dtype": dtype, "init": "rand"}


def operator(draw: random.Random) -> Scenario:
    chip, multiple = draw.choice(["910B2", "910B4", "910C", "950PR"]), draw.choice([1, 16, 256])
    op = draw.choice(["matmul"] * 4 + ["add", "softmax", "cast"])

    def size(low: int, high: int) -> int:
        return draw.randint(low, high) // multiple * multiple

    if op == "matmul":
        m, k, n, b_trans = size(3000, 9000), size(256, 2500), size(2000, 7000), draw.random() < 0.5
        tensors = {"a": tensor(m, k), "b": tensor(n, k) if b_trans else tensor(k, n), "out": tensor(m, n)}
        attributes = {"b_trans": b_trans, "activation": draw.choice(["none"] * 3 + ["gelu"])}
    else:
        shape, attributes = (size(10_000, 25_000), size(2000, 6000)), {}
        tensors = {name: tensor(*shape) for name in ("ab" if op == "add" else "a")}
        tensors["out"] = tensor(*shape, dtype="fp32" if op == "cast" else "fp16")
    step = {"op": op, "in": list(tensors)[:-1], "out": ["out"], "with": attributes}
    return {"chip": chip, "tensors": tensors, "steps": [step]}


def collective(draw: random.Random) -> Scenario:
    op = draw.choice(["all_reduce"] * 3 + ["all_gather", "reduce_scatter", "all_to_all", "broadcast"])
    ranks, chip = draw.choice([40, 48, 50, 64, 72]), draw.choice(["910B2", "910C", "950PR"])
    algorithm = draw.choice(["auto", "mesh", *(["pairwise"] if op == "all_to_all" else ["ring", "double_ring", "nhr"])])
    parts = {"all_gather": (1, ranks), "reduce_scatter": (ranks, 1), "all_to_all": (ranks, ranks)}.get(op, (1, 1))
    count = int(10 ** draw.uniform(4, 7.5)) // max(parts)
    tensors = {"x": tensor(count * parts[0]), "y": tensor(count * parts[1])}
    step = {"op": op, "in": ["x"], "out": ["y"], "with": {"algorithm": algorithm}}
    return {"chip": chip, "ranks": ranks, "tensors": tensors, "steps": [step]}


def main(path: Path) -> None:
    for make in (operator, collective):
        errors, unequal = [], 0
        for seed in range(CASES):
            path.write_text(yaml.safe_dump({"version": 1, **make(random.Random(seed))}), encoding="utf-8")
            if (fast := cannsim_perf.run(path, data=False, trace=False)).folded:
                full = cannsim_perf.run(path, data=False, trace=False, full=True)
                pipes = [abs(fast.busy_us[pipe] / busy_us - 1) for pipe, busy_us in full.busy_us.items() if busy_us]
                errors.append((abs(fast.latency_us / full.latency_us - 1), max(pipes, default=0)))
                unequal += fast.counters != full.counters
        latency, pipe = map(max, zip(*errors, strict=True))
        print(
            f"{make.__name__}s: {len(errors)} of {CASES} fold; at worst {latency:.2%} in latency and {pipe:.2%} in a "
            f"pipe; {sum(max(each) > 0.02 for each in errors)} beyond 2%; {unequal} with other counters",
            flush=True,
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder, "case.yaml"))
