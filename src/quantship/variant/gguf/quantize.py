"""Quantizes the baseline, and splits a file that is too large for the Hub."""

from dataclasses import replace
from pathlib import Path

from quantship.process import COUNTER, Job
from quantship.store.step import Step, StoredFile
from quantship.store.store import Store
from quantship.target.lock import cores
from quantship.toolchains.llama_cpp import LlamaCpp
from quantship.variant.gguf.artifact import Artifact
from quantship.variant.gguf.imatrix import IMATRIX_NAME

CONTROL = "control-"
"""How the names of the files of `quantize_ends` begin."""


def quantize(
    store: Store,
    llama: LlamaCpp,
    baseline: Artifact,
    variant: str,
    imatrix: StoredFile | None,
    output_type: str | None = None,
) -> Artifact:
    options = ["--output-tensor-type", output_type] if output_type else []
    return _quantize(store, llama, baseline, variant, variant, imatrix, options)


def quantize_ends(store: Store, llama: LlamaCpp, baseline: Artifact, embedding_type: str, output_type: str) -> Artifact:
    """The baseline with nothing quantized but its embedding and its output tensor."""
    options = ["--token-embedding-type", embedding_type, "--output-tensor-type", output_type]
    return _quantize(
        store, llama, baseline, f"{CONTROL}{embedding_type}-{output_type}", baseline.variant, None, options
    )


def _quantize(
    store: Store,
    llama: LlamaCpp,
    baseline: Artifact,
    variant: str,
    kind: str,
    imatrix: StoredFile | None,
    options: list[str],
) -> Artifact:
    name = f"{baseline.model}-{variant}.gguf"

    def run(job: Job) -> None:
        run_quantizer(job, llama, baseline, job.folder / name, kind, imatrix, options)

    inputs = {
        "baseline": baseline.digest,
        "type": kind,
        "tensor types": options,
        "importance matrix": imatrix.sha256 if imatrix else None,
        "engine": llama.engine_key,
        "method": 1,
    }
    output = store.run(Step("quantize", baseline.model, variant, inputs, cores), run)
    return replace(baseline, variant=variant, files=(output.files[name],))


def run_quantizer(
    job: Job, llama: LlamaCpp, baseline: Artifact, path: Path, kind: str, imatrix: StoredFile | None, options: list[str]
) -> None:
    link = job.folder / IMATRIX_NAME
    if imatrix:
        link.symlink_to(imatrix.path)
    # The converter leaves some sources' tensors quantized, such as gpt-oss's experts.
    flags = ["--allow-requantize", *options, *(["--imatrix", link.name] if imatrix else [])]
    command = [llama.tool("llama-quantize"), *flags, baseline.path, path, kind, llama.working_threads]
    job.run("llama-quantize", command, meter=COUNTER)
    link.unlink(missing_ok=True)


def split(store: Store, llama: LlamaCpp, artifact: Artifact, above_gb: float) -> Artifact:
    megabytes = round(above_gb * 1000)
    if artifact.size_bytes <= megabytes * 1_000_000:
        return artifact

    def run(job: Job) -> None:
        prefix = job.folder / artifact.path.stem
        command = [
            llama.tool("llama-gguf-split"),
            "--split",
            "--split-max-size",
            f"{megabytes}M",
            artifact.path,
            prefix,
        ]
        job.run("llama-gguf-split", command)

    inputs = {"file": artifact.digest, "size limit": megabytes, "engine": llama.engine_key, "method": 1}
    output = store.run(Step("split", artifact.model, artifact.variant, inputs), run)
    return replace(artifact, files=tuple(output.files.values()))
