"""`quantship release` as a user runs it, with Prefect and MLflow."""

import json
import subprocess
import sys
import tempfile
from importlib import import_module

from quantship.core.machine import target_of, this_machine
from quantship.recipe.model import SourceSettings
from quantship.source.source import resolve_source

ITEMS = (
    {"query": "The capital of France is", "choices": ["a ripe banana", "Paris"], "gold": 1},
    {"query": "Monday, Tuesday, Wednesday,", "choices": ["Thursday", "purple socks"], "gold": 0},
)


def run(options):
    for package in ("prefect", "mlflow"):  # without them, or without the model, this part is skipped
        import_module(package)
    resolve_source(options.model, SourceSettings())
    arguments = [options.model, "--recipe", options.recipe, "--quant", "Q4_K_M", "--depth", "quick", "--json"]
    with tempfile.NamedTemporaryFile("w", suffix=".jsonl") as items:
        print(*map(json.dumps, ITEMS), sep="\n", file=items, flush=True)
        command = [sys.executable, "-m", "quantship", "release", *arguments, "--eval", items.name]
        done = subprocess.run(command, capture_output=True, text=True)
    print(done.stderr)
    assert done.returncode == 0, "\n".join([f"It exited with {done.returncode}.", *done.stderr.splitlines()[-6:]])
    quant = json.loads(done.stdout)["variants"][-1]
    speed, kld = quant["speed"], quant["fidelity"]["kld"]
    assert speed, " ".join(note["reason"] for note in quant["not_run"] if note["check"] == "benchmark")
    yield f"Q4_K_M on {speed['target']}: {speed['decode_tokens_per_s']:,.0f} tokens/s, KL divergence {kld:.3g}."
    assert [(each["baseline"], each["value"]) for each in quant["evals"]] == [(1, 1)], quant["evals"]
    assert speed["target"] == target_of(this_machine())
