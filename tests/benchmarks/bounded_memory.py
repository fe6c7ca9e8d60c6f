"""Usage: python -m tests.benchmarks.bounded_memory FOLDER [VARIANT] [--gb 1] [--cap-gb 0.9] [--only PART]...

Writes a random checkpoint to FOLDER unless it is there, and runs a release's steps for one variant under a memory cap.
Prints each step's time, and its peak anonymous memory summed over all processes. Linux only.
`--only` runs a part alone, also one that such a release does not have. Only `build` and `emulation` need a variant.

The cap is RLIMIT_DATA, which every process inherits. It counts all private writable mappings, touched or not, so it is
stricter than a machine of that size about a file that is mapped copy-on-write. It leaves out read-only mappings, whose
pages the kernel can drop. llama-server starts without it. The exit status is 1 if any peak exceeds the cap.
ggml reserves 0.7 GB that it hardly touches for the graph of a 10 GB checkpoint, which therefore needs --cap-gb 2.
"""

import argparse
import json
import math
import multiprocessing
import re
import resource
import tempfile
import threading
import zlib
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import numpy as np
import psutil
from huggingface_hub import constants, hf_hub_download

from quantship.api.findings import errors_in
from quantship.api.formats import Context
from quantship.api.stages import Origin
from quantship.core import machine, progress
from quantship.core.process import Job
from quantship.core.store import Store
from quantship.corpus.text import Corpus, gather_documents
from quantship.engines.llama_cpp import source_logits
from quantship.engines.llama_cpp.server import LlamaServer
from quantship.formats.gguf.format import GGUF
from quantship.pipeline import build
from quantship.recipe.model import Recipe
from quantship.registry import FORMATS, format_of, spec_of
from quantship.serving.dialect import COMPLETION
from quantship.serving.server import Needs
from quantship.source.mends import open_source
from quantship.source.source import resolve_source
from quantship.source.task import Retrieval
from quantship.source.tensors import Entry, read_entries, safetensors_header
from quantship.stages import blame
from quantship.stages.retrieval import outputs
from tests.support.adapters import adapter_files
from tests.support.files import write_files
from tests.support.hub import FakeHub
from tests.support.releases import SMOLLM

# A layer has 20 MB, so that 10 GB stay within llama.cpp's limit of 512 layers.
WIDTH, MLP, HEAD, VOCABULARY, CONTEXT = 512, 6144, 64, 49152, 256
SHARD_BYTES = 250_000_000
CHUNKS, CHUNK_TOKENS = 2, 32
RANK, ANSWER_TOKENS, REPO = 8, 3, "acme/large"
TEXTS = [f"Why is the sky {colour}?" for colour in ("blue", "red", "grey", "black", "white", "pink")]
UNCOUNTED = set()  # process ids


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
        if process.pid in UNCOUNTED:
            continue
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


def load_source(address, variant, home):
    context = Context(Store(home), Recipe.model_validate({"variants": [variant]} if variant else {}))
    source = open_source(str(address), context.recipe.source)
    return replace(context, checkpoint=build.load_checkpoint(context, source))


def run_steps(folder, variant, home):
    context, format = load_source(folder, variant, home), format_of(variant)
    store, recipe, llama = context.store, context.recipe, GGUF.toolchain(context)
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


def build_alone(folder, variant, home):
    """Build and audit a variant that needs no baseline."""
    context = load_source(folder, variant, home)
    documents = gather_documents(context.store, context.recipe, FORMATS)
    context = replace(context, corpus=shorten(GGUF.render_corpus(context, documents)))
    return require_built(build.build_variant(context, variant)), context


def run_build(folder, variant, home):
    format_of(variant).make_proxy(*build_alone(folder, variant, home))


def run_emulation(folder, variant, home):
    """Without a baseline, the emulation also runs the source."""
    artifact, context = build_alone(folder, variant, home)
    emulate = format_of(variant).make_emulator(artifact, context)
    return {f"{variant}, emulated": emulate(GGUF.toolchain(context), None).fidelity}


def run_answers(folder, variant, home):
    context = load_source(folder, variant, home)
    llama = GGUF.toolchain(context)
    assert blame.ask_source(context.store, llama, context.checkpoint, TEXTS, False, ANSWER_TOKENS, False)


def run_embedding(folder, variant, home):
    context = load_source(folder, variant, home)
    origin = Origin(context.checkpoint, lambda: GGUF.toolchain(context), allow_code=False)
    model = Retrieval(task="embedding", pooling="last")
    outputs.ask_source(context.store, origin, model, outputs.Texts(TEXTS, [], []))


def run_reread(folder, variant, home):
    """The second reading of a GGUF holds the whole model, and so needs --cap-gb 0. A negative limit triggers it."""
    context = load_source(folder, variant, home)
    documents = gather_documents(context.store, context.recipe, FORMATS)
    text = shorten(GGUF.render_corpus(context, documents)).evaluation
    server = LlamaServer(GGUF.toolchain(context), GGUF.convert(context))
    with patch.object(source_logits, "_DENSE_LIMIT", -1):
        (finding,) = server.compare_with_source(context.store, text, context.checkpoint, False).notes
    assert "In transformers, the same file" in finding.message, finding.message


def write_adapter(base, folder):
    """Write an adapter that changes every matrix in the layers."""
    rng, factors = np.random.default_rng(0), {}
    for name, entry in read_entries(resolve_source(str(base), Recipe().source)).items():
        if name.endswith("_proj.weight"):
            module = f"base_model.model.{name.removesuffix('.weight')}"
            factors[f"{module}.lora_A.weight"] = rng.standard_normal((RANK, entry.shape[1]), np.float32) / 100
            factors[f"{module}.lora_B.weight"] = rng.standard_normal((entry.shape[0], RANK), np.float32) / 100
    write_files(folder, adapter_files(factors, base_model_name_or_path=str(base), r=RANK))


def run_merge(folder, variant, home):
    """The merged copy is not kept."""
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        with without_the_limit(), multiprocessing.Pool(1) as pool:  # writing the adapter is no step of a release
            pool.apply(write_adapter, (folder, Path(scratch, "adapter")))
        load_source(Path(scratch, "adapter"), variant, Path(scratch, "home"))


def serve_as_the_hub(folder, connection):
    with without_the_limit(), FakeHub() as hub:
        hub.push(REPO, {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()})
        connection.send(hub.url)
        connection.recv()


def run_download(folder, variant, home):
    """Download over plain HTTP from the tests' Hub, which holds the checkpoint in memory and is not counted."""
    ours, theirs = multiprocessing.Pipe()
    hub = multiprocessing.Process(target=serve_as_the_hub, args=(folder, theirs), daemon=True)
    hub.start()
    UNCOUNTED.add(hub.pid)
    theirs.close()
    url = ours.recv()
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, url)
    with patch.multiple(constants, ENDPOINT=url, HUGGINGFACE_CO_URL_TEMPLATE=template, HF_HUB_DISABLE_XET=True):
        load_source(REPO, variant, home)
    ours.send(None)
    hub.join()


PARTS = {
    "download": run_download,
    "merge": run_merge,
    "answers": run_answers,
    "embedding": run_embedding,
    "reread": run_reread,
    "build": run_build,
    "emulation": run_emulation,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("variant", nargs="?", help="Without this or --only, the checkpoint is only written.")
    parser.add_argument("--gb", type=float, default=1, help="The size of a new checkpoint.")
    parser.add_argument("--experts", type=int, default=0, help="The experts in each layer of a new checkpoint.")
    parser.add_argument("--cap-gb", type=float, default=0.9, help="0 for no cap.")
    parser.add_argument("--home", type=Path, help="Keeps the steps, so that a second run resumes.")
    parser.add_argument("--only", choices=PARTS, action="append", help="`build` and `emulation` are for NVFP4 or FP8.")
    args = parser.parse_args()
    if not (args.folder / "config.json").exists():
        write_checkpoint(args.folder, args.gb * 1e9, args.experts)
    if args.variant or args.only:
        if args.cap_gb:
            cap_memory(int(args.cap_gb * 1e9))
        print("| Step | Peak anonymous memory, MB | Seconds |\n|---|---|---|")
        with tempfile.TemporaryDirectory() as empty, progress.reporting_to(reporter := PeakReporter()):
            for run in map(PARTS.get, args.only) if args.only else [run_steps]:
                scores = run(args.folder.resolve(), args.variant, args.home or Path(empty)) or {}
                for name, fidelity in scores.items():
                    print(f"KLD of {name}: {fidelity.kld:.3g} at {fidelity.positions} positions")
        raise SystemExit(int(0 < args.cap_gb * 1e9 < max(reporter.peaks.values(), default=0)))
