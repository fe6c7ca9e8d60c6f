"""Usage: python -m tests.benchmarks.eval_agreement FOLDER [--items 500] [--dtype float32] [--batch-size 16]

Scores FOLDER's arc_easy.jsonl, piqa.jsonl and lambada_openai.jsonl twice: with the evals stage on the BF16 GGUF, and
with lm-eval's own command and `hf` backend on the source. Each time runs from the files to the scores, with nothing
stored but the model. The YAML files below are written apart from the stage's own tasks, so that they check those too.
"""

import argparse
import json
import subprocess
import tempfile
import time
from pathlib import Path

import yaml

from quantship.api.stages import Trial
from quantship.core.store import Store
from quantship.core.toolchain import site_packages
from quantship.engines.llama_cpp.server import LlamaServer
from quantship.formats.gguf.convert import convert
from quantship.formats.gguf.toolchain import ensure_llama_cpp
from quantship.formats.modelopt.toolchain import ensure_modelopt
from quantship.recipe.model import Recipe
from quantship.source.checkpoint import fetch_checkpoint
from quantship.source.source import resolve_source
from quantship.stages.evals.harness import Harness
from quantship.stages.evals.stage import EvalsStage
from quantship.stages.gate import Gate
from tests.support.releases import SMOLLM

CHOICE = {"output_type": "multiple_choice", "doc_to_text": "query", "doc_to_choice": "choices", "doc_to_target": "gold"}
LAST_WORD = {"output_type": "loglikelihood", "doc_to_text": "context", "doc_to_target": " {{continuation}}"}
TASKS = {"arc_easy": CHOICE, "piqa": CHOICE, "lambada_openai": LAST_WORD}
# ModelOpt's toolchain has torch, transformers and accelerate, which the `hf` backend needs.
RUN_LM_EVAL = "import runpy, sys; sys.path.append(sys.argv.pop(1)); runpy.run_module('lm_eval', run_name='__main__')"


def score_with_hf(folder, source, options):
    for name, config in TASKS.items():
        data = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": f"{options.folder}/{name}.jsonl"}}}
        metrics = [{"metric": "acc", "aggregation": "mean", "higher_is_better": True}]
        task = {"task": f"local_{name}", "test_split": "test", "metric_list": metrics, **data, **config}
        (folder / f"{name}.yaml").write_text(yaml.safe_dump(task))
    python, packages = ensure_modelopt(Recipe().modelopt).python, site_packages(Harness(Recipe().evals).ensure())
    flags = {
        "--model": "hf",
        "--model_args": f"pretrained={source},dtype={options.dtype}",
        "--device": "cpu",
        "--include_path": folder,
        "--tasks": ",".join(f"local_{name}" for name in TASKS),
        "--limit": options.items,
        "--batch_size": options.batch_size,
        "--output_path": folder / "hf",
    }
    started = time.perf_counter()
    subprocess.run([python, "-c", RUN_LM_EVAL, packages, *(f"{k}={v}" for k, v in flags.items())], check=True)
    seconds, results = time.perf_counter() - started, json.loads(next(folder.glob("hf/*/results*.json")).read_bytes())
    return [results["results"][f"local_{name}"]["acc,none"] for name in TASKS], seconds


def score_with_the_stage(store, server, options):
    tasks = [f"{options.folder}/{name}.jsonl" for name in TASKS]
    recipe, started = Recipe.model_validate({"evals": {"tasks": tasks, "limit": options.items}}), time.perf_counter()
    report, _ = Gate(store, recipe.gate, None, [EvalsStage()], recipe).baseline(Trial("BF16", server), None)
    assert [result.n for result in report.evals] == [options.items] * len(TASKS), report
    return [result.value for result in report.evals], time.perf_counter() - started


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=lambda text: Path(text).resolve())
    parser.add_argument("--items", type=int, default=500)
    parser.add_argument("--dtype", default="float32", help="On a CPU, float32 is the fastest for the hf backend.")
    parser.add_argument("--batch-size", default="16")
    options, recipe = parser.parse_args(), Recipe()
    with tempfile.TemporaryDirectory() as folder:
        store, llama = Store(Path(folder, "home")), ensure_llama_cpp(recipe.llama_cpp)
        checkpoint = fetch_checkpoint(store, resolve_source(SMOLLM, recipe.source))
        server = LlamaServer(llama, convert(store, llama, checkpoint, recipe))
        rows = {
            "quantship, BF16 GGUF": score_with_the_stage(store, server, options),
            f"lm-eval's hf backend, {options.dtype}": score_with_hf(Path(folder), checkpoint.folder, options),
        }
    print(f"| | {' | '.join(TASKS)} | Seconds |")
    for name, (scores, seconds) in rows.items():
        print(f"| {name} | {' | '.join(f'{100 * score:.1f}' for score in scores)} | {seconds:.0f} |")


if __name__ == "__main__":
    main()
