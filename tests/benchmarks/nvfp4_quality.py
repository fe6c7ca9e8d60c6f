"""Usage: python -m tests.benchmarks.nvfp4_quality WIKITEXT SOURCE CASE... [--chunks N]

Builds each case in QUANTSHIP_HOME, and emulates it on two texts that calibration has not seen: with its weights alone,
and with its activations too. A case is a modelopt.method, or a tuned variant. Ratios are to the first case.
"""

import argparse
import json
import subprocess
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from pydoc_data.topics import topics

from quantship.api.formats import Context
from quantship.core.files import home_folder
from quantship.core.process import tool_environment
from quantship.core.store import Store
from quantship.core.toolchain import script_environment
from quantship.corpus.text import gather_documents
from quantship.formats.modelopt.emulate import describe_matrices
from quantship.formats.modelopt.export import read_export_contents, read_headers
from quantship.formats.modelopt.format import CHECKPOINT
from quantship.pipeline.build import load_checkpoint
from quantship.recipe.model import Recipe
from quantship.registry import FORMATS
from quantship.source.source import resolve_source


def build(source, case):
    variant, method = (case, "gptq") if ":" in case else ("NVFP4", case)
    recipe = Recipe.model_validate({"variants": [variant], "modelopt": {"method": method}})
    context = Context(Store(home_folder()), recipe)
    context = replace(context, checkpoint=load_checkpoint(context, resolve_source(source, recipe.source), CHECKPOINT))
    documents = gather_documents(context.store, recipe, FORMATS)
    context, began = replace(context, corpus=CHECKPOINT.render_corpus(context, documents)), time.monotonic()
    export, seconds = CHECKPOINT.build(variant, context).artifact, time.monotonic() - began
    contents, report = read_export_contents(export), CHECKPOINT.inspect(export, context)
    shares = ", ".join(f"{name} {share:.0%}" for name, share in contents.type_shares.items())
    audit = "passes" if report.passed else [finding.message for finding in report.findings]
    print(f"{case}: {export.size_bytes:,} bytes in {seconds:.0f} s; {contents.scheme}; {shares}; {audit}", flush=True)
    return context, describe_matrices(read_headers(export), context.checkpoint)


def main(options, folder):
    contexts, exports = zip(*(build(options.source, case) for case in options.cases), strict=True)
    (folder / "reference.txt").write_text("\n".join(topics.values()))
    request = {"texts": [str(options.wikitext), str(folder / "reference.txt")], "chunks": options.chunks}
    (folder / "request.json").write_text(
        json.dumps(request | {"exports": dict(zip(options.cases, exports, strict=True))})
    )
    script, python = Path(__file__).with_name("score_exports.py"), CHECKPOINT.toolchain(contexts[0]).python
    with script_environment() as env:
        command = [python, script, contexts[0].checkpoint.folder, folder / "request.json"]
        subprocess.run(command, env=tool_environment(env), check=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("wikitext", type=Path)
    parser.add_argument("source")
    parser.add_argument("cases", nargs="+")
    parser.add_argument("--chunks", type=int, default=8)
    with tempfile.TemporaryDirectory() as scratch:
        main(parser.parse_args(), Path(scratch))
