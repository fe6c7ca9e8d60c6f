"""Usage: python -m tests.benchmarks.bounded_memory FOLDER VARIANT [--gb 1] [--cap-gb 0.9] [--experts 0] [--home HOME]

Writes a random checkpoint to FOLDER unless it is there, and runs a release's steps for one variant under a memory cap.
Prints each step's time, and its peak anonymous memory summed over all processes. Linux only.

The cap is RLIMIT_DATA, which every process inherits. It counts all private writable mappings, touched or not, so it is
stricter than a machine of that size about a file that is mapped copy-on-write. It leaves out read-only mappings, whose
pages the kernel can drop. llama-server starts without it. The exit status is 1 if any peak exceeds the cap.
ggml reserves 0.7 GB that it hardly touches for the graph of a 10 GB checkpoint, which therefore needs --cap-gb 2.
"""

import argparse
import json
import math
import re
import resource
import tempfile
import threading
import zlib
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import psutil
from huggingface_hub import hf_hub_download

from quantship.api.findings import errors_in
from quantship.api.formats import Context
from quantship.core import machine, progress
from quantship.core.process import Job
from quantship.core.store import Store
from quantship.corpus.text import Corpus, gather_documents
from quantship.engines.llama_cpp.server import LlamaServer
from quantship.formats.gguf.format import GGUF
from quantship.pipeline import build
from quantship.recipe.model import Recipe
from quantship.registry import FORMATS, format_of, spec_of
from quantship.serving.dialect import COMPLETION
from quantship.serving.server import Needs
from quantship.source.source import resolve_source
from quantship.source.tensors import Entry, safetensors_header
from tests.support.releases import SMOLLM

# A layer has 20 MB, so that 10 GB stay within llama.cpp's limit of 512 layers.
WIDTH, MLP, HEAD, VOCABULARY, CONTEXT = 512, 6144, 64, 49152, 256
SHARD_BYTES = 250_000_000
CHUNKS, CHUNK_TOKENS = 2, 32


def list_layer_shapes(experts):
    shapes = {"input_layernorm": (WIDTH,), "post_attention_layernorm": (WIDTH,)}
    shapes |= {f"self_attn.{part}_proj": (WIDTH if part in "qo" else HEAD, WIDTH) for part in "qkvo"}
    size = MLP // (experts or 1)
    mlp = {"gate_proj": (size, WIDTH), "up_proj": (size, WIDTH), "down_proj": (WIDTH, size)}
    if not experts:
        return shapes | {f"mlp.{name}": shape for name, shape in mlp.items()}
    shapes |= {"self_attn.q_norm": (HEAD,), "self_attn.k_norm": (HEAD,), "mlp.gate": (experts, WIDTH)}
    return shapes | {f"mlp.experts.{i}.{name}": shape for i in range(experts) for name, shape in mlp.items()}


def to_bf16(values):
    return (values.astype(np.float32).view(np.uint32) >> 16).astype(np.uint16)


def make_tensor(name, shape, noise):
    """Cut a tensor from one block of noise. One channel makes the model predict common tokens, as the gate requires."""
    if len(shape) == 1:
        return to_bf16(np.ones(shape))
    start = zlib.crc32(name.encode()) % (1 << 20)
    values = noise[start : start + math.prod(shape)].reshape(shape)
    if shape[0] == VOCABULARY:
        values = values.copy()
        values[:, 0] = to_bf16(np.full(1, 16) if "embed" in name else -np.log(np.arange(VOCABULARY) + 10) / 21)
    return values


def write_checkpoint(folder, size_bytes, experts):
    for name in ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"):
        hf_hub_download(SMOLLM, name, local_dir=folder)
    layer = list_layer_shapes(experts)
    layers = math.ceil((size_bytes - 4 * VOCABULARY * WIDTH) / sum(2 * math.prod(shape) for shape in layer.values()))
    shapes = {"model.embed_tokens": (VOCABULARY, WIDTH)}
    shapes |= {f"model.layers.{i}.{name}": shape for i in range(layers) for name, shape in layer.items()}
    shapes |= {"model.norm": (WIDTH,), "lm_head": (VOCABULARY, WIDTH)}
    shards, total = {}, 0
    for name, shape in shapes.items():
        entry = Entry("BF16", shape, 2 * math.prod(shape))
        shards.setdefault(total // SHARD_BYTES + 1, {})[f"{name}.weight"] = entry
        total += entry.size_bytes
    noise = to_bf16(np.random.default_rng(0).standard_normal(VOCABULARY * WIDTH + (1 << 20), np.float32) / 200)
    weight_map = {}
    for number, entries in shards.items():
        path = folder / f"model-{number:05}-of-{len(shards):05}.safetensors"
        weight_map |= dict.fromkeys(entries, path.name)
        with path.open("wb") as file:
            file.write(safetensors_header(entries))
            file.writelines(make_tensor(name, entry.shape, noise) for name, entry in entries.items())
    index = {"metadata": {"total_size": total}, "weight_map": weight_map}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    config = {
        "architectures": ["Qwen3MoeForCausalLM" if experts else "LlamaForCausalLM"],
        "model_type": "qwen3_moe" if experts else "llama",
        "hidden_size": WIDTH,
        "intermediate_size": MLP,
        "head_dim": HEAD,
        "num_attention_heads": WIDTH // HEAD,
        "num_key_value_heads": 1,
        "num_hidden_layers": layers,
        "vocab_size": VOCABULARY,
        "max_position_embeddings": CONTEXT,
        "rms_norm_eps": 1e-5,
        "rope_theta": 10000.0,
        "tie_word_embeddings": False,
        "torch_dtype": "bfloat16",
        "bos_token_id": 1,
        "eos_token_id": 2,
    }
    if experts:
        config |= {"num_experts": experts, "num_experts_per_tok": 2, "moe_intermediate_size": MLP // experts}
        config["norm_topk_prob"] = True
    (folder / "config.json").write_text(json.dumps(config, indent=2))


def read_anonymous_bytes():
    """Sum the anonymous and the shared memory of this process and its descendants."""
    total = 0
    for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
        with suppress(OSError):
            sizes = re.findall(r"Rss(?:Anon|Shmem):\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text())
            total += 1024 * sum(map(int, sizes))
    return total


class PeakReporter(progress.Reporter):
    """Prints a table row for each step as it ends."""

    def __init__(self):
        self.peaks = {}
        threading.Thread(target=self.sample, daemon=True).start()

    def sample(self):
        while not threading.Event().wait(0.1):
            size = read_anonymous_bytes()
            for activity, peak in self.peaks.copy().items():
                self.peaks[activity] = max(peak, size)

    def started(self, activity):
        self.peaks[activity] = read_anonymous_bytes()

    def ended(self, activity, succeeded):
        title = activity.title if succeeded else f"{activity.title} (failed)"
        print(f"| {title} | {self.peaks[activity] / 1e6:,.0f} | {activity.seconds:,.0f} |", flush=True)


def cap_memory(cap_bytes):
    resource.setrlimit(resource.RLIMIT_DATA, (cap_bytes, resource.RLIM_INFINITY))
    # quantship plans by a container's limit, so the cap is presented as one.
    machine._read_cgroup_limits = lambda: iter([(cap_bytes, read_anonymous_bytes())])
    machine.this_machine.cache_clear()


@contextmanager
def without_the_limit():
    """llama-server's --check-tensors reserves a thread's stack for each tensor, which RLIMIT_DATA counts in full."""
    limits = resource.getrlimit(resource.RLIMIT_DATA)
    resource.setrlimit(resource.RLIMIT_DATA, (limits[1], limits[1]))
    yield
    resource.setrlimit(resource.RLIMIT_DATA, limits)


def shorten(corpus):
    texts = (corpus.calibration, corpus.evaluation)
    return Corpus(*(text and replace(text, chunks=CHUNKS, chunk_tokens=CHUNK_TOKENS) for text in texts))


def require_built(outcome):
    if outcome.error:
        raise outcome.error
    assert not errors_in(outcome.findings), outcome.findings
    return outcome.artifact


def serve(context, server):
    with tempfile.TemporaryDirectory() as folder, server.in_use(), progress.activity(f"serve {server.variant}") as bar:
        job = Job(Path(folder), context.store.home / f"serve-{server.variant}.log", bar)
        with without_the_limit(), server.running(job, Needs(CONTEXT)) as client:
            reply = client.reply(COMPLETION, {"prompt": "The sky is", "max_tokens": 2, "temperature": 0})
            assert not reply.error, reply.error


def run_steps(folder, variant, home):
    recipe, format = Recipe.model_validate({"variants": [variant]}), format_of(variant)
    context = Context(Store(home), recipe)
    store, llama = context.store, GGUF.toolchain(context)
    context = replace(context, checkpoint=build.load_checkpoint(context, resolve_source(str(folder), recipe.source)))
    context = replace(context, corpus=shorten(GGUF.render_corpus(context, gather_documents(store, recipe, FORMATS))))
    context, baseline = build.convert_source(context, is_released=False)
    server = LlamaServer(llama, require_built(baseline))
    comparison = server.compare_with_source(store, context.corpus.evaluation, context.checkpoint, False)
    assert comparison.fidelity and not comparison.notes, comparison.notes
    scores = {"BF16 from the source": comparison.fidelity}
    if not server.exceeds_memory(Needs(CONTEXT)):  # as in a release
        serve(context, server)
    if spec_of(variant).uses_imatrix:
        context = replace(context, imatrix=GGUF.calibrate(context))
    artifact = require_built(build.build_variant(context, variant))
    if emulate := format.make_emulator(artifact, context):
        scores[f"{variant}, emulated"] = emulate(llama, comparison.reference.file).fidelity
    server = LlamaServer(llama, format.make_proxy(artifact, context) if format.proxy_format else artifact)
    scores[server.variant] = server.measure_fidelity(store, comparison.reference)
    serve(context, server)
    return scores


def run_build(folder, variant, home):
    """Build and audit a variant that needs no baseline, and repack it."""
    context = Context(Store(home), recipe := Recipe.model_validate({"variants": [variant]}))
    context = replace(context, checkpoint=build.load_checkpoint(context, resolve_source(str(folder), recipe.source)))
    documents = gather_documents(context.store, recipe, FORMATS)
    context = replace(context, corpus=shorten(GGUF.render_corpus(context, documents)))
    format_of(variant).make_proxy(require_built(build.build_variant(context, variant)), context)
    return {}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("variant", nargs="?", help="Without one, the checkpoint is only written.")
    parser.add_argument("--gb", type=float, default=1, help="The size of a new checkpoint.")
    parser.add_argument("--experts", type=int, default=0, help="The experts in each layer of a new checkpoint.")
    parser.add_argument("--cap-gb", type=float, default=0.9, help="0 for no cap.")
    parser.add_argument("--home", type=Path, help="Keeps the steps, so that a second run resumes.")
    parser.add_argument("--build-only", action="store_true", help="For NVFP4 or FP8: leave out scoring and serving.")
    args = parser.parse_args()
    run = run_build if args.build_only else run_steps
    if not (args.folder / "config.json").exists():
        write_checkpoint(args.folder, args.gb * 1e9, args.experts)
    if args.variant:
        if args.cap_gb:
            cap_memory(int(args.cap_gb * 1e9))
        print("| Step | Peak anonymous memory, MB | Seconds |\n|---|---|---|")
        with tempfile.TemporaryDirectory() as empty, progress.reporting_to(reporter := PeakReporter()):
            for name, fidelity in run(args.folder.resolve(), args.variant, args.home or Path(empty)).items():
                print(f"KLD of {name}: {fidelity.kld:.3g} at {fidelity.positions} positions")
        raise SystemExit(int(0 < args.cap_gb * 1e9 < max(reporter.peaks.values(), default=0)))
