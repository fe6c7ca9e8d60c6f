"""Implements the Format interface for NVFP4 and FP8 checkpoints, and for the GGUF that NVFP4 is repacked into."""

import glob
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

from quantship.api.artifact import Artifact, FileFacts
from quantship.api.blame import blame_file
from quantship.api.emulation import Emulator
from quantship.api.estimates import Cost, FileSize, Forecast
from quantship.api.findings import Finding, GateReport, Notes, report_of
from quantship.api.fit import SizedModel
from quantship.api.formats import Built, Context, Coverage, Files, Format, VariantSpec
from quantship.api.manifest import Manifest, RunEntry, VariantEntry
from quantship.core.driver import USE_THE_CPU, require_cuda
from quantship.core.errors import InputError, Problems, QuantshipError
from quantship.core.machine import Machine, SetupCheck
from quantship.core.triton_setup import require_triton
from quantship.formats.gguf.artifact import GgufArtifact
from quantship.formats.gguf.format import GGUF, REPO_KIND, GgufFiles, as_gguf
from quantship.formats.gguf.tune.choices import UNQUANTIZED
from quantship.formats.modelopt import coverage
from quantship.formats.modelopt.audit.audit import audit, audit_third_party
from quantship.formats.modelopt.build import describe_calibration, quantize
from quantship.formats.modelopt.emulate import emulate_export
from quantship.formats.modelopt.estimate import (
    detect_quantization,
    estimate_cost,
    estimate_shared_cost,
    estimate_size,
    size_checkpoint,
)
from quantship.formats.modelopt.export import QUANT_CONFIG, Export, open_export, read_export_contents
from quantship.formats.modelopt.layers import find_obstacle, list_warnings
from quantship.formats.modelopt.repack import repack
from quantship.formats.modelopt.toolchain import LOCK, ModelOpt, ensure_modelopt, modelopt_is_built
from quantship.formats.modelopt.tuned import choose_layers_to_exclude, choose_layout, parse_goal
from quantship.recipe.model import Recipe
from quantship.recipe.variants import (
    CHECKPOINT_VARIANTS,
    NVFP4,
    NVFP4_GGUF,
    TUNED_NVFP4,
    is_checkpoint,
    is_tuned_nvfp4,
    label_checkpoint,
)
from quantship.source.dequantize import dequantize_checkpoint
from quantship.source.files import match_names, notice_files
from quantship.source.source import Source
from quantship.source.tensors import Entries, Shapes


class _MadeWithModelOpt(Format):
    def check_machine(self, variant: str, source: Source, recipe: Recipe, builder: Machine) -> QuantshipError | None:
        return find_obstacle(variant, source, recipe, builder)

    def require_setup(self, recipe: Recipe, machine: Machine) -> None:
        problems = Problems()
        if not any(package.startswith("torch") for package in recipe.modelopt.packages):
            with problems.collect():
                require_cuda(machine, LOCK, "ModelOpt", f"Or choose only GGUF types with --quant. {USE_THE_CPU}")
        with problems.collect():
            require_triton(machine)
        problems.raise_any()

    def warnings(self, variant: str, source: Source, recipe: Recipe, builder: Machine) -> list[str]:
        return list_warnings(variant, source, recipe, builder)

    def estimate(self, variant: str, source: Source, shapes: Shapes, recipe: Recipe) -> FileSize:
        return estimate_size(variant, source, shapes, recipe)

    def estimate_cost(self, variant: str, forecast: Forecast) -> Cost:
        return estimate_cost(variant, forecast)

    def estimate_shared_cost(self, variants: Sequence[str], forecast: Forecast) -> Cost:
        # The checkpoint and its repack share the work, so the format of the first such variant counts it.
        first = [name for name in forecast.variants if is_checkpoint(name) or name == NVFP4_GGUF][:1]
        return estimate_shared_cost([name for name in first if name in variants], forecast)

    def uses_calibration_text(self, recipe: Recipe) -> bool:
        return any(map(self.parse, recipe.variants or ()))

    def max_calibration_tokens(self, recipe: Recipe) -> int:
        return recipe.modelopt.max_calibration_tokens if self.uses_calibration_text(recipe) else 0

    def toolchain(self, context: Context) -> ModelOpt:
        return context.toolchains.get("modelopt", lambda: ensure_modelopt(context.recipe.modelopt))

    def repair(self, rejected: Artifact, more_bytes: int, context: Context) -> Built:
        if is_tuned_nvfp4(rejected.variant):
            before = choose_layout(context, self.toolchain(context), rejected.variant)[0]
            after = choose_layout(context, self.toolchain(context), rejected.variant, more_bytes)[0]
            changed = {unit: after.get(unit, UNQUANTIZED) for unit in before if after.get(unit) != before[unit]}
            return replace(CHECKPOINT.build(rejected.variant, context, more_bytes), raised=changed)
        layers = choose_layers_to_exclude(context, self.toolchain(context), rejected.variant, more_bytes)
        settings = context.recipe.modelopt
        settings = settings.model_copy(update={"exclude": settings.exclude + tuple(layers)})
        excluding = replace(context, recipe=context.recipe.model_copy(update={"modelopt": settings}))
        return replace(self.build(rejected.variant, excluding), raised=dict.fromkeys(layers, UNQUANTIZED))


class CheckpointFormat(_MadeWithModelOpt):
    artifact_type = Export
    repo_kinds = (*CHECKPOINT_VARIANTS, label_checkpoint(TUNED_NVFP4))
    proxy_format = GGUF
    is_folder = True
    proxy_waiver_key = "vllm.waiver"
    coverage_checks = ("vllm", "native FP4")
    tracked_tools: ClassVar = {"modelopt": "nvidia-modelopt"}

    def parse(self, variant: str) -> VariantSpec | None:
        if not is_checkpoint(variant):
            return None
        may_grow = variant in (*CHECKPOINT_VARIANTS, TUNED_NVFP4)
        return VariantSpec(label_checkpoint(variant), (variant, f"{variant}_GGUF"), may_grow=may_grow)

    def check_names(self, variants: Sequence[str], recipe: Recipe) -> Mapping[str, QuantshipError | None]:
        for variant in filter(is_tuned_nvfp4, variants):
            parse_goal(variant)
        return {}

    def detect_variant(self, source: Source, entries: Entries) -> str | None:
        return detect_quantization(source, entries)

    def size_source(self, variant: str, source: Source, entries: Entries, context: Context) -> SizedModel:
        return size_checkpoint(variant, source, entries, context.recipe.modelopt)

    def check_setup(self, machine: Machine) -> list[SetupCheck]:
        state = "installed" if modelopt_is_built() else "not installed yet; the first NVFP4 or FP8 release installs it"
        return [SetupCheck("ModelOpt", "ok", state)]

    def build(self, variant: str, context: Context, more_bytes: int = 0) -> Built:
        assert context.checkpoint and context.corpus
        modelopt, store, recipe = self.toolchain(context), context.store, context.recipe
        layout, notes = choose_layout(context, modelopt, variant, more_bytes) if is_tuned_nvfp4(variant) else (None, [])
        export = quantize(store, modelopt, context.checkpoint, context.corpus, recipe, variant, layout)
        findings: Notes = [Finding(check="tuning", severity="info", message=note) for note in notes]
        return Built(export, findings, quantization=describe_calibration(export))

    def open(self, home: Path, path: Path) -> Export | None:
        return open_export(home, path) if path.is_dir() else None

    def find_damage(self, artifact: Artifact, source: Source | None) -> Notes:
        if source and source.is_gguf:
            cause = f"A checkpoint folder cannot be compared with the GGUF {source.file}."
            raise InputError(cause, "Pass the checkpoint that it was quantized from as --source.")
        return []

    def inspect(self, artifact: Artifact, context: Context, *, is_ours: bool = True) -> GateReport:
        store, export, checkpoint = context.store, as_export(artifact), context.checkpoint
        checkpoint = checkpoint and dequantize_checkpoint(store, checkpoint)
        notes: Notes
        if is_ours:
            notes = [*audit(store, self.toolchain(context), export, checkpoint)]
        else:
            allow_code = context.recipe.source.allow_code
            notes = audit_third_party(store, lambda: GGUF.toolchain(context), export, checkpoint, allow_code)
        return blame_file(report_of(notes), None, is_ours=is_ours, is_baseline=False, has_source=bool(checkpoint))

    def describe(self, artifact: Artifact, *, with_layout: bool = False) -> dict[str, Any]:
        contents = read_export_contents(as_export(artifact))
        names = ("parameters", "bits_per_weight", "layer_bits_per_weight", "type_shares", "scheme", "kv_cache")
        return {name: getattr(contents, name) for name in names}

    def limit_bits(self, artifact: Artifact, *, as_proxy: bool = False) -> float:
        """Return the bits that select the quality limits. The GGUF proxy runs with unquantized activations."""
        return coverage.limit_bits(read_export_contents(as_export(artifact)).scheme, with_activations=not as_proxy)

    def make_proxy(self, artifact: Artifact, context: Context) -> GgufArtifact:
        return repack(context.store, GGUF.toolchain(context), as_export(artifact), context.recipe.source.allow_code)

    def make_emulator(self, artifact: Artifact, context: Context) -> Emulator:
        return partial(emulate_export, as_export(artifact), context)

    def coverage(
        self, facts: FileFacts, native_runs: Sequence[RunEntry], is_emulated: bool, recipe: Recipe, builder: Machine
    ) -> Coverage:
        scheme, waiver = facts.scheme or "", recipe.vllm.waiver
        is_verified = False if "W4A4" in scheme else None
        if not native_runs:
            notes = [*coverage.report_no_vllm_run(scheme, facts.kv_cache, is_emulated, waiver)]
            return Coverage(notes, is_verified, waiver)
        if "W4A4" not in scheme or recipe.gate.depth == "static":
            return Coverage(w4a4_verified=is_verified)
        if coverage.list_w4a4_targets(native_runs, lambda run: run.machine or builder):
            return Coverage(w4a4_verified=True)
        if any(coverage.ran_native_fp4(run.machine or builder, run.kernels) for run in native_runs):
            return Coverage([*coverage.report_unscored_fp4()], is_verified)
        return Coverage([*coverage.report_no_native_fp4(native_runs[0].kernels)], is_verified)

    def revise_coverage(self, entry: VariantEntry, manifest: Manifest) -> VariantEntry:
        if entry.w4a4_verified and not coverage.list_w4a4_targets(entry.runs, manifest.machine_of):
            return entry.model_copy(update={"w4a4_verified": False})
        return entry

    def open_released(
        self, home: Path, model: str, variant: str, folder: Path, files: Files, shared_files: Files
    ) -> Export:
        return Export(model, variant, folder, files)

    def make_card_metadata(self, manifest: Manifest) -> dict[str, Any]:
        return {"library_name": "vllm", "tags": ["modelopt"]}

    def find_weights(self, paths: Collection[str], model: str, variants: Collection[str]) -> list[str]:
        return match_names(paths, ("model*.safetensors", "pytorch_model*.bin", "*.index.json"))

    def predict_paths(self, source: Source, variants: Collection[str]) -> list[str]:
        notices = notice_files(source.files, source.card.license_file)
        return [glob.escape(name) for name in (QUANT_CONFIG, *source.files) if name not in notices]


CHECKPOINT = CheckpointFormat()


class RepackFormat(_MadeWithModelOpt, GgufFiles):
    """The NVFP4 GGUF format: ModelOpt quantizes the weights, and the converted file is treated like any other GGUF."""

    def parse(self, variant: str) -> VariantSpec | None:
        return VariantSpec(REPO_KIND, (NVFP4, NVFP4_GGUF)) if variant == NVFP4_GGUF else None

    def build(self, variant: str, context: Context) -> Built:
        exported = CHECKPOINT.build(NVFP4, context)
        assert exported.artifact
        report = CHECKPOINT.inspect(exported.artifact, context)
        if not report.passed:
            return replace(exported, artifact=None, notes=report.notes)
        file = replace(
            CHECKPOINT.make_proxy(exported.artifact, context), projector=as_gguf(context.unquantized).projector
        )
        return replace(exported, artifact=file, notes=report.notes)

    def open(self, home: Path, path: Path) -> None:
        """Open nothing, because the GGUF format opens every GGUF file, including these."""


REPACK = RepackFormat()


def as_export(weights: object) -> Export:
    assert isinstance(weights, Export)
    return weights
