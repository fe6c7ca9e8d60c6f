"""Writes a released checkpoint's vllm-recipe.yaml: its profiles in the format of vllm-project/recipes."""

import graphlib
import itertools
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, date, datetime
from functools import partial
from typing import Any

import yaml

from quantship.api.manifest import Manifest, RunEntry, VariantEntry
from quantship.core.machine import known_targets
from quantship.core.text_files import PortableDumper
from quantship.engines.vllm.recipe_chosen import add_chosen_flags, describe_chosen_flags
from quantship.engines.vllm.recipe_schema import HARDWARE
from quantship.engines.vllm.toolchain import LOCK
from quantship.formats.modelopt.coverage import list_w4a4_targets, ran_native_fp4
from quantship.formats.modelopt.export import CONFIG, Export, read_export_contents
from quantship.recipe.fields import public_text
from quantship.recipe.model import Recipe
from quantship.recipe.profile import Profile, applies, profiles_for, resolve, split_options
from quantship.recipe.serve import EngineServing, Flags, Override, ProfileSettings
from quantship.recipe.variants import NVFP4, remove_tuning

SPECULATION = "spec_decoding"
_MEMORY_FOR_WEIGHTS = 1.2


@dataclass(frozen=True)
class _FlagSections:
    """Splits one variant's flags into the recipe's sections. A `target` of None is a machine without overrides."""

    serving: EngineServing
    variant: str

    def base(self) -> Flags:
        return _merge_flags([self.serving, *self._overrides(None)])

    def for_hardware(self, target: str) -> Flags:
        """Merge the overrides that apply to `target`, starting at the first one that names targets.

        Later overrides for all targets are repeated here, so that they still take precedence.
        """
        overrides = itertools.dropwhile(lambda override: not override.targets, self._overrides(target))
        return _merge_flags(list(overrides))

    def for_feature(self, name: str, target: str | None) -> Flags:
        feature = self.serving.features[name]
        return _merge_flags(
            [feature, *(_select_conflicting(override, feature) for override in self._overrides(target))]
        )

    def for_mode(self, name: str, draft: tuple[str, ...], target: str | None) -> Flags:
        """Return a speculative mode's flags. `draft` is the pinned draft model's repo and commit, or empty."""
        own, overrides = self.serving.speculative[name], self._overrides(target, name)
        added = _merge_flags([own, *(override for override in overrides if override.speculative)])
        parts = (each if each.speculative else _select_conflicting(each, added) for each in overrides)
        flags = _merge_flags([own, *parts])
        speculative = resolve(self.serving, name, ProfileSettings(speculative=name), self.variant, target).speculative
        assert speculative
        return flags.model_copy(update={"args": (*flags.args, *speculative.vllm_args(*draft))})

    def tensor_parallel(self, target: str | None) -> int | None:
        flags = _merge_flags([self.serving, *self._overrides(target)])
        return Profile.model_construct(args=flags.args).number_of("-tp", "--tensor-parallel-size")

    def feature_order(self, profiles: Sequence[Profile]) -> list[str]:
        """List the features that the profiles use, in an order consistent with every profile if one exists."""
        used = [name for name in self.serving.features if any(name in profile.features for profile in profiles)]
        sorter = graphlib.TopologicalSorter[str](dict.fromkeys(used, ()))
        for profile in profiles:
            for earlier, later in itertools.pairwise(profile.features):
                sorter.add(later, earlier)
        try:
            return list(sorter.static_order())
        except graphlib.CycleError:
            return used

    def _overrides(self, target: str | None, mode: str | None = None) -> list[Override]:
        return [override for override in self.serving.overrides if applies(override, self.variant, target, mode)]


def _merge_flags(parts: Sequence[Flags]) -> Flags:
    """Merge flags and variables. The last value of a repeated flag wins."""
    options: dict[str, tuple[str, ...]] = {}
    for words in (words for part in parts for words in split_options(part.args)):
        options.pop(words[0], None)
        options[words[0]] = words
    env = {name: value for part in parts for name, value in part.env.items()}
    return Flags.model_construct(args=tuple(itertools.chain(*options.values())), env=env)


def _select_conflicting(override: Flags, other: Flags) -> Flags:
    settings = {_normalize_flag_name(words[0]) for words in split_options(other.args)}

    def clashes(word: str) -> bool:
        # Only vLLM knows a short flag's long name, so assume that it conflicts.
        return _normalize_flag_name(word) in settings or any(
            not each.startswith("--") for each in (word, *settings) if settings
        )

    args = tuple(word for words in split_options(override.args) if clashes(words[0]) for word in words)
    return Flags.model_construct(
        args=args, env={name: value for name, value in override.env.items() if name in other.env}
    )


def _normalize_flag_name(word: str) -> str:
    """Normalize a flag's name, so that --x, --no-x, --enable-x and --disable-x compare equal."""
    return re.sub(r"^--(no-)?((en|dis)able-)?", "--", word.partition("=")[0].replace("_", "-"))


@dataclass(frozen=True)
class RecipeFacts:
    """The facts about a released checkpoint that its vLLM recipe states."""

    model: str
    """The source's name."""
    model_id: str
    """The released folder's name, or its Hub repo."""
    source_repo: str | None
    variant: str
    scheme: str
    parameters: int
    size_bytes: int
    context_tokens: int | None
    is_moe: bool
    vllm_version: str
    verified_targets: tuple[str, ...]
    failed_profiles: tuple[str, ...]
    drafts: Mapping[str, tuple[str, str]]
    """The draft model's repo and commit, by speculative mode."""
    updated: date
    weights_only_targets: tuple[str, ...] = ()
    """Targets where a W4A4 checkpoint passed without FP4 kernels. They are not marked as verified."""
    names_local_files: bool = False
    caveats: tuple[str, ...] = ()
    """One sentence for each check that did not run."""


def render_vllm_recipe(facts: RecipeFacts, serving: EngineServing, targets: Sequence[str]) -> str:
    named = (target for override in serving.overrides for target in override.targets)
    every_target = list(dict.fromkeys([*targets, *named, *facts.verified_targets, *facts.weights_only_targets]))
    hardware = {target: key for target in every_target if (key := _hardware_key(target))}
    profiles = [each for each in profiles_for(serving, facts.variant, None) if each.name not in facts.failed_profiles]
    parts = _FlagSections(serving, facts.variant)
    features = _build_features(facts, parts, profiles, hardware)
    on_by_default = profiles[0].features if profiles else ()
    recipe = {
        "meta": _build_meta(facts, hardware),
        "model": _build_model(facts, parts.base()),
        "features": features,
        "opt_in_features": [name for name in features if name not in on_by_default],
        "variants": {"default": _build_variant(facts, parts, hardware)},
        "compatible_strategies": ["single_node_tp"],
        "guide": _write_guide(facts, profiles, every_target),
    }
    return yaml.dump(recipe, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=math.inf)


def _hardware_key(target: str) -> str | None:
    return known_targets()[target].vllm_hardware if target in known_targets() else None


def _build_meta(facts: RecipeFacts, hardware: Mapping[str, str]) -> dict[str, Any]:
    # vLLM's recipes site shows uncommon hardware only if it is listed. `supported` lists it without claiming a test.
    common = {each.name for each in HARDWARE if each.is_common}
    status = {key: "supported" for key in hardware.values() if key not in common}
    status |= {key: "verified" for target, key in hardware.items() if target in facts.verified_targets}
    return {
        "title": f"{facts.model} {facts.variant}",
        "slug": re.sub(r"[^a-z0-9.]+", "-", f"{facts.model} {facts.variant}".lower()).strip("-"),
        "provider": facts.source_repo.partition("/")[0] if facts.source_repo else "unknown",
        "description": f"{facts.source_repo or facts.model}, quantized to {facts.variant} ({facts.scheme})",
        "date_updated": facts.updated,
        "tasks": ["text"],
        "hardware": status,
    }


def _build_model(facts: RecipeFacts, base: Flags) -> dict[str, Any]:
    billions = facts.parameters / 1e9
    return {
        # The format requires exactly one slash, and vLLM accepts ./folder as well as owner/repo.
        "model_id": facts.model_id if "/" in facts.model_id else "./" + re.sub(r"\s", "-", facts.model_id),
        "min_vllm_version": facts.vllm_version.partition("+")[0],
        "architecture": "moe" if facts.is_moe else "dense",
        "parameter_count": f"{round(billions, 1):g}B" if billions >= 1 else f"{billions * 1000:.3g}M",
        **({"context_length": facts.context_tokens} if facts.context_tokens else {}),
        **_serialize_flags(base, "base_"),
    }


def _build_variant(facts: RecipeFacts, parts: _FlagSections, hardware: Mapping[str, str]) -> dict[str, Any]:
    variant: dict[str, Any] = {
        "precision": remove_tuning(facts.variant).lower(),
        "vram_minimum_gb": math.ceil(facts.size_bytes * _MEMORY_FOR_WEIGHTS / 1e9),
        "description": f"{facts.variant} ({facts.scheme})",
    }
    blackwell = {each.name for each in HARDWARE if each.generation == "blackwell"}
    if remove_tuning(facts.variant) == NVFP4 and (
        "W4A4" not in facts.scheme or not blackwell.issuperset(hardware.values())
    ):
        variant["precision_hardware"] = {"brand": "NVIDIA"}  # otherwise the site offers NVFP4 only on Blackwell
    # vLLM's recipes site appends its own --tensor-parallel-size to our flags, unless `tp` is set.
    sizes = {key: parts.tensor_parallel(target) for target, key in [*hardware.items(), (None, "default")]}
    if any(sizes.values()):
        variant["tp"] = {key: size for key, size in sizes.items() if size}
    overrides = {
        key: flags
        for target, key in hardware.items()
        if (flags := _serialize_flags(parts.for_hardware(target), "extra_"))
    }
    if overrides:
        variant["hardware_overrides"] = overrides
    return variant


def _build_features(
    facts: RecipeFacts, parts: _FlagSections, profiles: Sequence[Profile], hardware: Mapping[str, str]
) -> dict[str, Any]:
    serving, features = parts.serving, {}
    for name in parts.feature_order(profiles):
        flags = _serialize_by_hardware(partial(parts.for_feature, name), hardware)
        # vLLM's recipes site reads a feature's override for one hardware model only inside a mode, so wrap it in one.
        body = {"modes": {"default": flags}} if "hardware_overrides" in flags else flags
        features[name] = {"description": serving.features[name].description or name.replace("_", " "), **body}
    modes = {
        mode: {
            "description": serving.speculative[mode].description or serving.speculative[mode].method,
            **_serialize_by_hardware(partial(parts.for_mode, mode, facts.drafts.get(mode, ())), hardware),
        }
        for mode in (profile.speculative.mode for profile in profiles if profile.speculative)
    }
    if modes:
        name = f"{SPECULATION}_mode" if SPECULATION in features else SPECULATION
        features[name] = {"description": "Speculative decoding", "default_mode": next(iter(modes)), "modes": modes}
    return features


def _serialize_by_hardware(flags_for: Callable[[str | None], Flags], hardware: Mapping[str, str]) -> dict[str, Any]:
    no_args: dict[str, Any] = {"args": []}
    usual = no_args | _serialize_flags(flags_for(None))
    own = {key: no_args | _serialize_flags(flags_for(target)) for target, key in hardware.items()}
    overrides = {key: flags for key, flags in own.items() if flags != usual}
    if overrides:
        return usual | {"hardware_overrides": overrides}
    return usual


def _serialize_flags(flags: Flags, prefix: str = "") -> dict[str, Any]:
    args = [public_text(word) for word in flags.args]
    env = {name: public_text(value) for name, value in flags.env.items()}
    return {f"{prefix}{key}": value for key, value in {"args": args, "env": env}.items() if value}


def _write_guide(facts: RecipeFacts, profiles: Sequence[Profile], targets: Sequence[str]) -> str:
    claims = _list_claims(facts, profiles, targets)
    rows = (
        f"| {p.name} | {', '.join(p.features) or 'none'} | {p.speculative.mode if p.speculative else 'none'} |"
        for p in profiles
    )
    lines = [
        f"{facts.source_repo or facts.model}, quantized to {facts.variant} ({facts.scheme}).",
        "The release's manifest has the test results.",
        "",
        "## What was verified",
        "",
        *(f"- {claim}" for claim in claims),
        "",
        "## Profiles",
        "",
        "| Profile | Features | Speculative decoding |",
        "|---|---|---|",
        *rows,
    ]
    return "\n".join(lines) + "\n"


def _list_claims(facts: RecipeFacts, profiles: Sequence[Profile], targets: Sequence[str]) -> Iterator[str]:
    if verified := ", ".join(facts.verified_targets):
        yield f"This checkpoint passed quantship's gate in vLLM {facts.vllm_version} on: {verified}."
    else:
        yield "This checkpoint is not verified in vLLM on any hardware."
    if weights_only := ", ".join(facts.weights_only_targets):
        yield f"The gate passed on {weights_only} without FP4 kernels, so W4A4 is not verified there."
    if local_files := ", ".join(sorted({path.name for profile in profiles for path in profile.local_files()})):
        yield f"The serve flags refer to local files that are not in the release: {local_files}."
    elif facts.names_local_files:
        yield "The serve flags refer to local files that are not in the release."
    if others := ", ".join(target for target in targets if target not in facts.verified_targets):
        yield f"This checkpoint is not verified on: {others}. The recipe's flags for those targets are untested."
    if unlisted := ", ".join(target for target in targets if not _hardware_key(target)):
        yield (
            f"vLLM's recipe format has no hardware key for {unlisted}, "
            "so the test status and flags for that hardware are left out."
        )
    if facts.failed_profiles:
        yield f"These serving profiles failed the gate, and are left out: {', '.join(facts.failed_profiles)}."
    with_drafts = dict.fromkeys(p.speculative.mode for p in profiles if p.speculative and p.speculative.draft)
    if unpinned := ", ".join(mode for mode in with_drafts if mode not in facts.drafts):
        yield f"The draft model is not pinned to a commit on the Hub for these speculative decoding modes: {unpinned}."
    yield from filter(None, facts.caveats)
    yield "These results apply only to the profiles below, not to other combinations of features."
    yield "The memory figure is an estimate from the size of the weights, not a measurement."


class _Dumper(PortableDumper):
    def represent_scalar(self, tag: str, value: Any, style: str | None = None) -> yaml.ScalarNode:
        return super().represent_scalar(tag, value, "|" if "\n" in value else style)

    def ignore_aliases(self, data: Any) -> bool:
        return True


def render_serve_recipe(
    manifest: Manifest,
    export: Export,
    entry: VariantEntry,
    source_gaps: Sequence[str] = (),
    recipe: Recipe | None = None,
) -> str:
    """Render the vllm-recipe.yaml of a released checkpoint.

    Without `recipe`, use the manifest's copy of the recipe, in which local paths are reduced to file names.
    """
    recipe = recipe or _read_serving_recipe(manifest)
    contents, runs = read_export_contents(export), [run for run in entry.runs if run.engine == "vllm"]

    def has_current_flags(run: RunEntry) -> bool:
        return run.profile.as_written() in (
            each.public() for each in profiles_for(recipe.serve.vllm, entry.name, run.target)
        )

    failed_on = {run.target for run in runs if run.profile.required and run.verdict == "fail"}
    passed = [run for run in runs if run.verdict == "pass" and run.target not in failed_on and run.has_answers]
    # Ignore runs from an earlier release that used different flags or a different vLLM version.
    passed = [run for run in passed if has_current_flags(run) and run.engine_version == runs[0].engine_version]
    first = next(profiles_for(recipe.serve.vllm, entry.name, None)).name
    targets = list(dict.fromkeys(run.target for run in passed))
    verified, native = targets, set(targets)
    if "W4A4" in contents.scheme:
        verified = list_w4a4_targets(passed, manifest.machine_of)
        native = {run.target for run in passed if ran_native_fp4(manifest.machine_of(run), run.kernels)}
    facts = RecipeFacts(
        model=export.model,
        model_id=manifest.repo or entry.folder or export.model,
        source_repo=manifest.source.repo,
        variant=export.variant,
        scheme=contents.scheme,
        parameters=contents.parameters,
        size_bytes=export.size_bytes,
        context_tokens=contents.context_tokens,
        is_moe=contents.is_moe,
        vllm_version=runs[0].engine_version if runs else recipe.vllm.version or LOCK.version_of("vllm"),
        verified_targets=tuple(verified),
        weights_only_targets=tuple(target for target in targets if target not in native),
        caveats=(*_list_caveats(manifest, entry, passed, recipe), *source_gaps),
        failed_profiles=tuple(
            dict.fromkeys(r.profile.name for r in runs if r.verdict == "fail" and r.profile.name != first)
        ),
        drafts={
            run.profile.speculative.mode: (run.draft.repo, run.draft.commit)
            for run in runs
            if run.profile.speculative and run.draft and run.draft.repo and run.draft.commit
        },
        # Use the export's date and not today's, so that a rerun gives the same file.
        updated=datetime.fromtimestamp(export.files[CONFIG].path.stat().st_mtime, UTC).date(),
        names_local_files=any(run.names_local_files for run in runs),
    )
    return render_vllm_recipe(facts, add_chosen_flags(recipe.serve.vllm, passed), recipe.targets)


def _list_caveats(manifest: Manifest, entry: VariantEntry, passed: list[RunEntry], recipe: Recipe) -> Iterator[str]:
    """List the checks and profiles that the passing runs in vLLM did not cover."""
    for target in dict.fromkeys(run.target for run in passed):
        here = [run for run in passed if run.target == target]
        depths = dict.fromkeys(manifest.provenance(run.release).depth for run in here)
        yield f"The gate ran on {target} with --depth {' and '.join(depths)}."
        yield from describe_chosen_flags(here, manifest)
        if not any(run.fidelity for run in here):
            yield f"On {target}, vLLM did not compare the checkpoint's logits with the source's."
        if checks := dict.fromkeys(note.check.replace("_", " ") for run in here for note in run.not_run):
            yield f"These checks were not run on {target}: {', '.join(checks)}."
        profiles = profiles_for(recipe.serve.vllm, entry.name, target)
        if untested := [each.name for each in profiles if each.name not in {run.profile.name for run in here}]:
            yield f"These serving profiles were not tested, or did not pass, on {target}: {', '.join(untested)}."


def _read_serving_recipe(manifest: Manifest) -> Recipe:
    sections = {key: manifest.recipe.get(key) for key in ("serve", "targets")}
    return Recipe.model_validate(sections | {"vllm": {"version": manifest.recipe.get("vllm", {}).get("version")}})
