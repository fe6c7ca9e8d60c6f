"""Implements the Format interface for GGUF: llama.cpp's own types, tuned files, and the BF16 baseline."""

import glob
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from quantship.api.artifact import Artifact
from quantship.api.estimates import Cost, CpuSpeed, FileSize, Forecast
from quantship.api.fidelity import Control, HasControls, Reference
from quantship.api.findings import Finding, GateReport, Notes, NotRun, errors_in
from quantship.api.fit import SizedModel
from quantship.api.formats import BaselineFormat, Built, Context, Defaults, Files, Format, VariantSpec
from quantship.api.manifest import Manifest
from quantship.core.errors import InputError, Problems, QuantshipError
from quantship.core.files import home_folder
from quantship.core.machine import Machine, SetupCheck
from quantship.core.step import Step, StoredFile
from quantship.core.store import Store
from quantship.formats.gguf.artifact import GgufArtifact, is_quantized, open_gguf, read_contents, read_gguf
from quantship.formats.gguf.checks.hyperparameters import describe_lost_rope_scaling
from quantship.formats.gguf.checks.inspect import check_header, inspect_gguf
from quantship.formats.gguf.control import choose_safe_output_type, measure_twin
from quantship.formats.gguf.convert import convert
from quantship.formats.gguf.cpu_speed import measure_cpu_speed
from quantship.formats.gguf.estimate import (
    estimate_cost,
    estimate_metadata_bytes,
    estimate_shared_cost,
    estimate_size,
    estimate_tuned_bits,
)
from quantship.formats.gguf.memory import compute_gguf_footprint
from quantship.formats.gguf.predict import needs_trial_conversion, run_trial_conversion, size_file, size_source
from quantship.formats.gguf.quantize import (
    IMATRIX_NAME,
    compute_imatrix,
    find_type_obstacle,
    import_imatrix,
    quantize,
    split,
)
from quantship.formats.gguf.quantized_source import adapt_defaults, checkpoint_to_convert, source_to_convert
from quantship.formats.gguf.toolchain import (
    LlamaCpp,
    check_gpu,
    ensure_llama_cpp,
    installing_llama_cpp,
    pinned_is_built,
    require_backend,
)
from quantship.formats.gguf.toolchain_build import find_compiler, require_checkout
from quantship.formats.gguf.tune.goal import Kld, Stock, parse_goal
from quantship.formats.gguf.tune.tune import repair_gguf, tune
from quantship.formats.gguf.tune.tuner import Tuner
from quantship.recipe.model import LlamaCppSettings, Recipe
from quantship.recipe.variants import BASELINE, MODELOPT_VARIANTS, NVFP4, is_tuned_gguf, pinned_types
from quantship.source.source import Source
from quantship.source.tensors import Entries, Entry, Shapes, guess_shapes_from_file_size, read_entries, shapes_of

REPO_KIND = "GGUF"
# Layers that an NVFP4 export leaves in 16 bits raise its mean bits per weight, and hardly lessen the damage.
_NVFP4_LIMIT_BITS = 4.5
_SMALLER_REFERENCE = Finding(
    check="reference",
    severity="warning",
    message=(
        "The baseline is a Q8_0 file instead of the unquantized source, "
        "so logits and fault rates are compared with Q8_0."
    ),
)


class GgufFiles(Format, HasControls):
    """The part of a Format that reads, checks and splits a finished GGUF, however it was made."""

    artifact_type = GgufArtifact
    repo_kinds = (REPO_KIND,)

    def package(self, artifact: Artifact, context: Context) -> GgufArtifact:
        return split(context.store, GGUF.toolchain(context), as_gguf(artifact), context.recipe.gguf.split_above_gb)

    def find_damage(self, artifact: Artifact, source: Source | None) -> Notes:
        errors = errors_in(check_header(as_gguf(artifact), None, None))
        return [*errors] if any(error.check == "file" for error in errors) else []

    def inspect(self, artifact: Artifact, context: Context, *, is_ours: bool = True) -> GateReport:
        """Check the file's bytes: the baseline's against the checkpoint, and any other file's against the baseline."""
        is_baseline = is_ours and artifact.variant == BASELINE
        bf16 = None if is_baseline or not context.unquantized else as_gguf(context.unquantized)
        spec = self.parse(artifact.variant)
        imatrix = context.imatrix if spec and spec.uses_imatrix else None
        llama, file = GGUF.toolchain(context), as_gguf(artifact)
        return inspect_gguf(context.store, llama, file, context.checkpoint, bf16, imatrix, is_ours=is_ours)

    def describe(self, artifact: Artifact, *, with_layout: bool = False) -> dict[str, Any]:
        file = as_gguf(artifact)
        contents = read_contents(file)
        names = ("parameters", "bits_per_weight", "layer_bits_per_weight", "type_shares")
        facts = {name: getattr(contents, name) for name in names} | {"footprint": compute_gguf_footprint(file)}
        if with_layout:
            tensors = read_gguf(file).tensors.values()
            facts["layout"] = {tensor.name: tensor.type_name for tensor in tensors if tensor.type_name != "F32"}
        return facts

    def limit_bits(self, artifact: Artifact, *, as_proxy: bool = False) -> float | None:
        return _NVFP4_LIMIT_BITS if "NVFP4" in read_contents(as_gguf(artifact)).type_shares else None

    def measure_control(
        self, artifact: Artifact, context: Context, reference: Reference, *, is_ours: bool
    ) -> Control | NotRun | None:
        file = as_gguf(artifact)
        if not is_quantized(file):
            return None
        return measure_twin(context, GGUF.toolchain(context), file, reference, is_ours=is_ours)

    def open_released(
        self, home: Path, model: str, variant: str, folder: Path, files: Files, shared_files: Files
    ) -> GgufArtifact:
        return GgufArtifact(model, variant, tuple(files.values()), *shared_files.values())


class GgufFormat(GgufFiles, BaselineFormat):
    compares_sizes = True
    imatrix_name = IMATRIX_NAME
    typical_variant = "Q4_K_M"

    def parse(self, variant: str) -> VariantSpec:
        """Accept any name, since a fork of llama.cpp may have its own types. The registry asks other formats first."""
        spec = VariantSpec(REPO_KIND, (variant,), uses_imatrix=variant != BASELINE)
        if not is_tuned_gguf(variant):
            # Larger types take longer. A fork's own types come last.
            kind = pinned_types().get(variant)
            return replace(spec, builds_in_parallel=True, build_priority=kind.bits if kind else 0)
        try:
            goal = parse_goal(variant)
        except InputError:
            return spec
        if isinstance(goal, Kld):
            return replace(spec, kld_goal=goal.limit)
        return replace(spec, may_grow=isinstance(goal, Stock))

    def check_names(self, variants: Sequence[str], recipe: Recipe) -> Mapping[str, QuantshipError | None]:
        return _check_types(variants, recipe, None if recipe.llama_cpp.is_fork else pinned_types())

    def check_recipe(self, recipe: Recipe) -> None:
        if isinstance(path := recipe.gguf.imatrix, Path) and not path.is_file():
            raise InputError(
                f"The importance matrix {path} is not a file.",
                "Check gguf.imatrix in the recipe. A relative path starts at the recipe's folder.",
            )
        if recipe.llama_cpp.path:
            require_checkout(recipe.llama_cpp.path)

    def adapt_defaults(self, variants: Sequence[str], source: Source, entries: Entries) -> Defaults:
        return adapt_defaults(variants, source, entries)

    def check_source(
        self,
        variants: Sequence[str],
        source: Source,
        entries: Mapping[str, Entry] | None,
        recipe: Recipe,
        problems: Problems,
    ) -> None:
        if entries or not problems:
            for name in filter(is_tuned_gguf, variants):
                with problems.collect():
                    estimate_tuned_bits(
                        name, source, shapes_of(entries) if entries else guess_shapes_from_file_size(source), recipe
                    )
        # Without other problems, `prepare` does this. A problem that is known should not wait for a compile.
        if problems and entries and recipe.llama_cpp == LlamaCppSettings() and pinned_is_built():
            with problems.collect():
                run_trial_conversion(
                    Store(home_folder()),
                    ensure_llama_cpp(recipe.llama_cpp),
                    *source_to_convert(source, entries),
                    recipe,
                )

    def require_setup(self, recipe: Recipe, machine: Machine) -> None:
        require_backend(machine, recipe.llama_cpp)

    def warnings(self, variant: str, source: Source, recipe: Recipe, builder: Machine) -> list[str]:
        lost = describe_lost_rope_scaling(source.text_config)
        return [f"A GGUF cannot hold config.json's {lost}."] if lost else []

    def estimate(self, variant: str, source: Source, shapes: Shapes, recipe: Recipe) -> FileSize | None:
        return estimate_size(variant, source, shapes, recipe)

    def estimate_header_bytes(self, source: Source) -> int:
        return estimate_metadata_bytes(source)

    def estimate_cost(self, variant: str, forecast: Forecast) -> Cost:
        return estimate_cost(variant, forecast)

    def estimate_shared_cost(self, variants: Sequence[str], forecast: Forecast) -> Cost:
        return estimate_shared_cost(variants, forecast)

    def predict_sizes(
        self, variants: Sequence[str], source: Source, entries: Mapping[str, Entry], context: Context
    ) -> dict[str, FileSize]:
        source, entries = source_to_convert(source, entries)
        return run_trial_conversion(context.store, self.toolchain(context), source, entries, context.recipe, variants)

    def measure_cpu_speed(self, types: Collection[str], context: Context) -> CpuSpeed:
        return measure_cpu_speed(self.toolchain(context), types)

    def size_file(self, path: Path, variant: str | None, context: Context) -> SizedModel:
        return size_file(context.store, path, variant, context.recipe)

    def size_source(self, variant: str, source: Source, entries: Entries, context: Context) -> SizedModel:
        return size_source(context.store, variant, *source_to_convert(source, entries), context.recipe)

    def check_setup(self, machine: Machine) -> list[SetupCheck]:
        is_built = pinned_is_built()
        state = "built" if is_built else "not built yet; the first release builds it"
        return [*check_gpu(machine), _check_compiler(is_built), SetupCheck("llama.cpp", "ok", state)]

    def uses_calibration_text(self, recipe: Recipe) -> bool:
        return recipe.gguf.imatrix == "compute" or recipe.may_tune

    def toolchain(self, context: Context) -> LlamaCpp:
        return context.toolchains.get("llama.cpp", lambda: ensure_llama_cpp(context.recipe.llama_cpp))

    def prepare(
        self, variants: Sequence[str], source: Source, context: Context, meanwhile: Callable[[], None]
    ) -> Mapping[str, QuantshipError | None]:
        settings = context.recipe.llama_cpp
        with installing_llama_cpp(settings) as llama:
            # Only the compiled tools can tell which types a fork has, and whether they read a GGUF source.
            is_early = not (llama.is_compiled or settings.is_fork or source.is_gguf)
            if is_early:
                _try_conversion(llama, source, context)
                meanwhile()
        context.toolchains.get("llama.cpp", lambda: llama)
        if not is_early:
            _try_conversion(llama, source, context)
        return _check_types(variants, context.recipe, llama.quant_types())

    def convert(self, context: Context) -> GgufArtifact:
        assert context.checkpoint
        checkpoint = checkpoint_to_convert(context.store, context.checkpoint)
        return convert(context.store, self.toolchain(context), checkpoint, context.recipe)

    def make_reference(self, context: Context) -> Built:
        llama, kind = self.toolchain(context), context.recipe.gate.reference
        output_type = choose_safe_output_type(context.recipe)
        file = quantize(context.store, llama, as_gguf(context.unquantized), kind, None, output_type)
        return Built(file, [_SMALLER_REFERENCE])

    def calibrate(self, context: Context) -> StoredFile | None:
        assert context.corpus
        setting, text = context.recipe.gguf.imatrix, context.corpus.calibration
        if isinstance(setting, Path):
            return import_imatrix(context.store, setting)
        if setting == "none" or not text:
            return None
        model = context.unquantized if context.recipe.gate.reference == BASELINE else context.reference
        return compute_imatrix(context.store, self.toolchain(context), as_gguf(model), text)

    def build(self, variant: str, context: Context) -> Built:
        if is_tuned_gguf(variant):
            return tune(self.make_tuner(context), variant)
        llama, bf16 = self.toolchain(context), as_gguf(context.unquantized)
        return Built(quantize(context.store, llama, bf16, variant, context.imatrix, context.recipe.gguf.output_type))

    def repair(self, rejected: Artifact, more_bytes: int, context: Context) -> Built:
        return repair_gguf(self.make_tuner(context), as_gguf(rejected), more_bytes)

    def make_tuner(self, context: Context) -> Tuner:
        assert context.checkpoint and context.corpus
        bf16 = as_gguf(context.unquantized or self.convert(context))
        llama = self.toolchain(context)
        return Tuner(context.store, llama, context.recipe, context.checkpoint, context.corpus, bf16, context.imatrix)

    def open(self, home: Path, path: Path) -> GgufArtifact | None:
        if not path.is_dir():
            return open_gguf(home, path)
        first_parts = list(path.glob("*-00001-of-*.gguf"))
        return open_gguf(home, first_parts[0]) if len(first_parts) == 1 else None

    def computes_imatrix(self, recipe: Recipe) -> bool:
        return recipe.gguf.imatrix == "compute"

    def make_card_metadata(self, manifest: Manifest) -> dict[str, Any]:
        has_imatrix = any(file.path == IMATRIX_NAME for file in manifest.files)
        return {"library_name": "gguf", "tags": ["imatrix"] if has_imatrix else []}

    def find_weights(self, paths: Collection[str], model: str, variants: Collection[str]) -> list[str]:
        forms = (rf"({re.escape(name)}/)?{re.escape(f'{model}-{name}')}(-\d+-of-\d+)?\.gguf" for name in variants)
        return [path for form in forms for path in paths if re.fullmatch(form, path)]

    def predict_paths(self, source: Source, variants: Collection[str]) -> list[str]:
        model = glob.escape(source.name)
        patterns = [IMATRIX_NAME, f"mmproj-{model}-BF16.gguf"]
        if any(map(is_tuned_gguf, variants)):
            patterns.append(f"*{model}-tuned-*.gguf")
        return patterns

    def is_intermediate(self, step: Step, variants: Collection[str], uploaded: Collection[str], recipe: Recipe) -> bool:
        """Whether the step made a stock file only to compare a tuned variant with."""
        # ModelOpt's step has the same kind, and NVFP4_GGUF is made from its output.
        needed = {*variants, recipe.gate.reference, NVFP4} - (pinned_types().keys() & uploaded)
        return step.kind == "quantize" and any(map(is_tuned_gguf, variants)) and step.variant not in needed


GGUF = GgufFormat()


def as_gguf(weights: object) -> GgufArtifact:
    assert isinstance(weights, GgufArtifact)
    return weights


def _check_compiler(is_built: bool) -> SetupCheck:
    if compiler := find_compiler():
        return SetupCheck("compiler", "ok", compiler)
    return SetupCheck("compiler", "warning" if is_built else "problem", "none; install a C++ compiler, or set CXX")


def _try_conversion(llama: LlamaCpp, source: Source, context: Context) -> None:
    if needs_trial_conversion(llama, source) and (entries := read_entries(source)):
        run_trial_conversion(context.store, llama, *source_to_convert(source, entries), context.recipe)


def _check_types(
    variants: Sequence[str], recipe: Recipe, known: Collection[str] | None
) -> dict[str, QuantshipError | None]:
    """Return each type's error, if any, also for the types in tuning goals. `known` is None for an unbuilt fork."""
    choices = None if known is None else [*known, *MODELOPT_VARIANTS]
    goals = (parse_goal(name, known) for name in variants if is_tuned_gguf(name))
    types = [*(goal.name for goal in goals if isinstance(goal, Stock)), *variants]
    return {name: find_type_obstacle(name, recipe, choices) for name in types if not is_tuned_gguf(name)}
