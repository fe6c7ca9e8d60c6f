"""Builds releases from fake files and measurements, through the real assembly code."""

import json
from dataclasses import dataclass, replace
from pathlib import Path

import yaml
from typer.testing import CliRunner

from quantship.api.findings import Answer, Fidelity, Finding, GateReport, NotRun, Symptom
from quantship.api.speed import Speed, SweepPoint
from quantship.cli.main import app
from quantship.core.files import sha256_file
from quantship.core.step import StoredFile
from quantship.core.store import Store
from quantship.corpus.text import Corpus, Text
from quantship.formats.gguf.artifact import GgufArtifact
from quantship.formats.modelopt.export import Export
from quantship.pipeline.outcome import Outcome, Run
from quantship.pipeline.plan import make_plan
from quantship.recipe.profile import Profile
from quantship.release.assemble import Evidence, assemble
from quantship.source.checkpoint import prepare_checkpoint
from tests.support.files import checkpoint_files, safetensors, write_files, write_small_gguf
from tests.support.hub import FakeHub
from tests.support.releases import Result

GGUF, NVFP4 = "acme/m-GGUF", "acme/m-NVFP4"
CARD = b"---\nlicense: apache-2.0\nlanguage: [en, no]\nmodel-index: [{name: m}]\n---\n# m\n"
LOOP = "And then the robot said hello to the other robot. " * 12
_BITS = {"BF16": 16, "Q8_0": 8, "Q5_K_M": 5, "NVFP4": 4.5, "Q4_K_M": 4, "Q3_K_M": 3, "Q2_K": 2}
_BITS["tuned:Q4_K_M"] = 4


def run_cli(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)))
    return Result(result.exit_code, result.stdout, result.stderr)


def publish(release, *arguments):
    return run_cli("publish", release.manifest.release, "--owner", "acme", "--json", *arguments)


def statuses(result):
    return [each["status"] for each in result.document["published"]]


def published(hub, repo=GGUF, revision="main"):
    return json.loads(hub.files(repo, revision)["manifest.json"])


def weights(hub, repo=GGUF):
    return sorted(name for name in hub.files(repo) if name.endswith(".gguf") and name != "imatrix.gguf")


def with_report(outcome, notes=(), run=0, **figures):
    """Return the outcome with notes and figures added to one run's report."""
    old = outcome.runs[run]
    return outcome.with_run_replaced(old, replace(old, report=old.report.adding(notes, **figures)))


@dataclass
class ReleaseFactory:
    home: Path
    scratch: Path
    hub: FakeHub
    bytes_per_bit: float = 600_000

    def release(self, *names, **options):
        return assemble(*self.measure(*names, **options))

    def measure(
        self, *names, failing=None, source="org/m", target="cpu", seed=0, parts=1, text=LOOP, recipe=None, **sections
    ):
        """`failing` gives, by variant, the check that rejects it. Another `seed` gives other bytes."""
        path = self.scratch / "recipe.yaml"
        path.write_text(yaml.safe_dump({"variants": list(names), **(recipe or {}), **sections}))
        request, store, failing = make_plan(str(source), str(path)), Store(self.home), failing or {}
        outcomes = [
            self._outcome(request.source.name, name, failing.get(name), target, seed, parts, text)
            for name in dict.fromkeys(("BF16", *names))
        ]
        imatrix = self._stored("imatrix.gguf", b"sums %d" % seed)
        corpus = Corpus(Text("built-in", imatrix, 32, 512), Text("built-in", self._stored("text", b"text"), 2, 512))
        evidence = Evidence(
            request, prepare_checkpoint(store, request.source, None), corpus, imatrix, {"llama.cpp": "f5e6915c2" * 4}
        )
        return store, evidence, outcomes

    def _stored(self, name, data):
        path = self.scratch / "store" / f"{hash(data):x}" / name
        if not path.exists():
            write_files(path.parent, {name: data})
        return StoredFile(path, len(data), sha256_file(path))

    def _artifact(self, model, name, seed, parts):
        if name == "NVFP4":
            return self._export(model, seed)
        header = write_small_gguf(self.scratch / "small.gguf").read_bytes()
        size = round(_BITS[name] * (self.bytes_per_bit if name != "BF16" else ReleaseFactory.bytes_per_bit))
        data = header + f"{name} {seed if name != 'BF16' else 0}".encode().ljust(size)
        suffixes = [f"-{n + 1:05d}-of-{parts:05d}" for n in range(parts)] if parts > 1 and name != "BF16" else [""]
        label = name.replace("tuned:", "tuned-4.85bpw-")
        files = (self._stored(f"{model}-{label}{suffix}.gguf", data + suffix.encode()) for suffix in suffixes)
        return GgufArtifact(model, name, tuple(files))

    def _export(self, model, seed):
        quantization = {"quant_algo": "NVFP4", "kv_cache_quant_algo": None, "group_size": 16, "exclude_modules": []}
        contents = {
            "config.json": checkpoint_files()["config.json"],
            "hf_quant_config.json": json.dumps({"quantization": quantization}).encode(),
            "model.safetensors": safetensors({"model.layers.0.mlp.up_proj.weight": [4096 + seed, 256]}),
        }
        folder = self.scratch / "store" / f"export-{seed}"
        if not folder.exists():
            write_files(folder, contents)
        files = {name: StoredFile(folder / name, len(contents[name]), sha256_file(folder / name)) for name in contents}
        return Export(model, "NVFP4", folder, files)

    def _outcome(self, model, name, failed_check, target, seed, parts, text):
        artifact, bits = self._artifact(model, name, seed, parts), _BITS[name]
        message = f"The {failed_check} is off: {text[:80]!r}"
        findings = [Finding(check=failed_check, severity="error", message=message)] if failed_check else []
        if failed_check in ("file", "weights"):
            return Outcome(name, findings=tuple(findings)).with_artifact(artifact)
        fidelity = Fidelity.of_the_reference(510, 20)
        if name != "BF16":
            figures = {"method": "llama-cpp-python", "kld": 2.0**-bits, "kld_error": 0.001, "top_token_agreement": 0.9}
            fidelity = fidelity.model_copy(update=figures)
        said = text if failed_check else "Sunlight is scattered by the air, and blue light most of all."
        faults = (Symptom(kind=failed_check, description="a fault", quote=said[:40]),) if failed_check else ()
        answer = Answer(
            probe="sky", prompt="Why is the sky blue?", text=said, tokens=None, finish_reason="stop", faults=faults
        )
        unrun = (NotRun(check="long_answers", reason="The standard depth has no such probe."),)
        report = GateReport(findings=tuple(findings), not_run=unrun, fidelity=fidelity, transcripts=(answer,))
        speed = Speed(
            **{"target": target, "prompt_tokens": 512, "output_tokens": 128, "repeats": 3},
            **{"prefill_tokens_per_s": 400, "prefill_spread": 9, "decode_tokens_per_s": 320 / bits, "decode_spread": 2},
            sweep=tuple(SweepPoint(streams=n, output_tokens_per_s=50 * n, decode_tokens_per_s=60) for n in (1, 4)),
        )
        run = Run(name, "llama.cpp", "f5e6915c2", target, Profile(), report=report, speed=None if findings else speed)
        return Outcome(name, runs=(run,)).with_artifact(artifact)
