"""Usage: python -m tests.benchmarks.tuned_quality WIKITEXT SOURCE TYPE... [--chunks N] [--recipe FILE]

Tunes each type in QUANTSHIP_HOME, and holds it against the stock file in llama-perplexity and llama-bench.
The second text is Python's language reference, of which the calibration text has nothing.
"""

import argparse
import json
import re
import statistics
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path
from pydoc_data.topics import topics

import psutil

from quantship.core.files import home_folder
from quantship.core.store import Store
from quantship.formats.gguf.artifact import read_contents
from quantship.formats.gguf.toolchain import ensure_llama_cpp
from quantship.formats.gguf.tune.tune import tune
from quantship.recipe.model import LlamaCppSettings
from tests.support.tuning import tuner_for


def run(llama, tool, *arguments):
    command = [llama.tool(tool), "--threads", llama.threads, *arguments]
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, check=True).stdout


def decode_ratio(llama, tuned, stock):
    """The best of each, in turns, so that a slow spell of the machine falls on both."""
    files = [word for file in (tuned, stock) * 7 for word in ("-m", file.path)]
    rates = [
        max(row["samples_ts"])
        for row in json.loads(run(llama, "llama-bench", *files, "-p", 0, "-n", 32, "-r", 2, "-o", "json"))
    ]
    return max(rates[::2]) / max(rates[1::2])


def private_bytes():
    """Of all the tools that run, without the files that they map."""
    with suppress(psutil.Error):
        sizes = [child.memory_info() for child in psutil.Process().children(recursive=True)]
        return sum(size.rss - size.shared for size in sizes)
    return 0


def tune_and_watch(tuner, variant):
    with ThreadPoolExecutor(1) as pool:
        tuned, peak = pool.submit(tune, tuner, variant), 0
        while wait([tuned], 0.2).not_done:
            peak = max(peak, private_bytes())
    return tuned.result(), peak


def main(options, folder):
    llama, store = ensure_llama_cpp(LlamaCppSettings()), Store(home_folder())
    tuner, sizes = (
        tuner_for(store, llama, options.source, options.recipe),
        ["-c", 512, "-b", 512, "--chunks", options.chunks],
    )
    (folder / "reference.txt").write_text("\n".join(topics.values()))
    references = {
        folder / f"{number}.logits": text for number, text in enumerate((options.wikitext, folder / "reference.txt"))
    }
    for logits, text in references.items():
        run(llama, "llama-perplexity", "-m", tuner.bf16.path, "-f", text, "--kl-divergence-base", logits, *sizes)

    def kld(file, logits):
        output = run(
            llama, "llama-perplexity", "-m", file.path, "--kl-divergence-base", logits, "--kl-divergence", *sizes
        )
        return float(re.search(r"Mean +KLD: +([\d.]+)", output)[1])

    ratios = []
    print("| Type | MB, stock | MB, tuned | WikiText | Python | Card (gate) | Decode | Seconds | Peak, GiB |")
    for name in options.types:
        began, (tuned, peak) = time.monotonic(), tune_and_watch(tuner, f"tuned:{name}")
        seconds, stock, record = time.monotonic() - began, tuner.stock(name), tuned.tuning
        pairs = [(kld(tuned.artifact, logits), kld(stock, logits)) for logits in references]
        ratios += [ours / theirs for ours, theirs in pairs]
        cells = [
            name,
            *(f"{file.size_bytes / 1e6:.2f}" for file in (stock, tuned.artifact)),
            *(f"{ours:.4f} / {theirs:.4f} = {ours / theirs:.2f}" for ours, theirs in pairs),
            f"{record.unlike.tuned_kld / record.unlike.stock_kld:.2f} ({record.tuned.kld / record.stock.kld:.2f})",
            f"{decode_ratio(llama, tuned.artifact, stock):.2f}",
            f"{seconds:.0f}",
            f"{peak / 2**30:.2f}",
        ]
        shares = ", ".join(f"{kind} {share:.0%}" for kind, share in read_contents(tuned.artifact).type_shares.items())
        print(f"| {' | '.join(cells)} | {shares}", flush=True)
    print(f"Geometric mean {statistics.geometric_mean(ratios):.3f}, largest {max(ratios):.3f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("wikitext", type=Path)
    parser.add_argument("source")
    parser.add_argument("types", nargs="+")
    parser.add_argument("--chunks", type=int, default=16)
    parser.add_argument("--recipe", default="default")
    with tempfile.TemporaryDirectory() as scratch:
        main(parser.parse_args(), Path(scratch))
