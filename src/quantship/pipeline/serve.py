"""Recreates, for `quantship serve`, the server settings with which a released variant passed the gate.

A manifest that was written in this QUANTSHIP_HOME is trusted for the flags, the draft model and the vLLM version. From
any other manifest, only allow-listed model settings are used. A custom command, container image or fork is taken only
from the user's recipe.
"""

import math
from dataclasses import replace

from quantship.api.allow_list import filter_profile
from quantship.api.formats import Context
from quantship.api.manifest import RECIPE_NAME, RunEntry, VariantEntry
from quantship.api.source_entry import SourceEntry
from quantship.core import progress
from quantship.core.errors import InputError, did_you_mean
from quantship.core.machine import Machine, target_of, this_machine
from quantship.core.store import Store
from quantship.manifest.local import ReleasedVariant, was_made_here
from quantship.recipe.model import Recipe
from quantship.recipe.profile import Chosen, Profile, profiles_for
from quantship.registry import BASELINE_FORMAT, engine_named, format_of_artifact
from quantship.serving.server import Server
from quantship.source.checkpoint import Checkpoint, fetch_checkpoint, tidy_checkpoint
from quantship.source.hub import parse_address
from quantship.source.source import resolve_source

_GIVE_THE_RECIPE = "Give the release's recipe with --recipe."


def choose_run(released: ReleasedVariant, profile: str | None, engine: str | None, recipe: Recipe) -> RunEntry:
    entry, machine = released.entry, this_machine()
    passed = [run for run in entry.runs if run.verdict == "pass" or _is_waived(run, entry)]
    passed.sort(key=lambda run: run.target != target_of(this_machine()))
    matching = [run for run in passed if engine in (None, run.engine) and profile in (None, run.profile.name)]
    if not matching:
        wanted = " ".join(filter(None, (engine and f"in {engine}", profile and f"with the profile {profile}")))
        choices = ", ".join(f"{run.profile.name} in {run.engine}" for run in passed)
        hint = did_you_mean(profile or "", {run.profile.name for run in passed} - {profile or ""})
        raise InputError(f"{entry.name} has no passing test run {wanted}.", f"{hint}These passed: {choices}.")
    for run in matching:
        if engine_named(run.engine).can_run(recipe, target_of(machine), bool(machine.gpus)):
            return run
    passed_in = engine_named(matching[0].engine)
    cause, next_step = passed_in.why_unavailable()
    raise InputError(f"{entry.name} passed only in {passed_in.title}. {cause}", next_step)


def _is_waived(run: RunEntry, entry: VariantEntry) -> bool:
    return bool(entry.waivers) and run.profile.required and run.release == entry.release


def released_server(
    store: Store, released: ReleasedVariant, profile_name: str | None, engine_name: str | None, own: Recipe | None
) -> Server:
    recipe = own or Recipe()
    run = choose_run(released, profile_name, engine_name, recipe)
    engine = engine_named(run.engine)
    weights = released.verified(store.home)
    is_trusted = was_made_here(store.home, released.manifest_bytes)
    variant = released.entry.name
    profile = _choose_profile(run.model_copy(update={"profile": run.profile.as_written()}), variant, own, is_trusted)
    chosen = _read_chosen(run, is_trusted)
    if run.profile.chosen and _has_same_gpus(run, released.manifest.machine_of(run)):
        profile = profile.with_chosen(chosen)
    else:
        recipe, profile = engine.pin_parsers(recipe, profile, chosen)
        if run.profile.chosen:
            progress.note(
                "This machine's GPUs differ from those of the gate, so the number of GPUs, "
                "the context length and the batch size are chosen anew."
            )
    draft = _fetch_draft(store, run, profile, recipe)
    for waiver in released.entry.waivers:
        progress.note(f"{variant} failed the check {waiver.check}, and was released by a waiver: {waiver.reason}")
    if released.entry.clearance == "none":
        progress.note(f"{variant} was tested with --depth static: it was loaded, but was sent no prompts.")
    context = Context(store, engine.pin_version(recipe, run.engine_version, may_install=is_trusted))
    _note_differences(run, engine.version(context), engine.target(context))
    if not engine.loads(format := format_of_artifact(weights)):
        progress.note(
            f"{weights.variant} is served as a converted copy in {engine.title}, as it was when it passed the gate."
        )
        weights = format.make_proxy(weights, context)
    if draft and engine.draft_needs_source(profile):
        context = replace(context, checkpoint=_fetch_pinned_checkpoint(store, released.manifest.source, None, recipe))
    return engine.server(weights, profile, context, draft)


def _choose_profile(run: RunEntry, variant: str, own: Recipe | None, is_trusted: bool) -> Profile:
    """Return the profile that passed the gate. Prefer the recipe's copy, since the manifest's has no local paths."""
    if own:
        serving = engine_named(run.engine).serving(own)
        if same := [
            profile for profile in profiles_for(serving, variant, run.target) if profile.public() == run.profile
        ]:
            return same[0]
        progress.note(
            f"The recipe's profile {run.profile.name} differs from the one that passed the gate, "
            "so the manifest's settings are used."
        )
    if run.names_local_files:
        raise InputError(
            f"The profile {run.profile.name} uses local files, and the manifest does not record their paths.",
            _GIVE_THE_RECIPE,
        )
    if is_trusted:
        return run.profile
    profile, left_out = filter_profile(run.profile, engine_named(run.engine).allow_list())
    if left_out:
        progress.note(
            "This QUANTSHIP_HOME has no record of making this release, so only known model settings are taken from "
            f"its manifest. Left out: {'; '.join(left_out)}. The gate ran with these settings. To use them, "
            f"read the release's {RECIPE_NAME} and, if you trust it, pass it or your own recipe with --recipe."
        )
    return profile


def _has_same_gpus(run: RunEntry, tested_on: Machine) -> bool:
    count = math.prod(run.profile.parallel_sizes())
    return this_machine().gpus[:count] == tested_on.gpus[:count]


def _read_chosen(run: RunEntry, is_trusted: bool) -> Chosen:
    """Return the flags that the engine added for the gate."""
    chosen = run.profile.chosen or Chosen()
    if is_trusted:
        return chosen
    allowed, left_out = filter_profile(Profile(args=chosen.args, env=chosen.env), engine_named(run.engine).allow_list())
    if left_out:
        progress.note(f"This release was made elsewhere, so these settings are left out: {'; '.join(left_out)}.")
    return chosen.model_copy(update={"args": allowed.args, "env": allowed.env})


def _fetch_draft(store: Store, run: RunEntry, profile: Profile, recipe: Recipe) -> Checkpoint | None:
    """Fetch the draft model that the profile names. The manifest's entry only pins its commit and its hashes."""
    name = profile.speculative.draft if profile.speculative else None
    if not run.draft:
        return None
    if not name:
        progress.note(
            f"The draft model {run.draft.pinned or run.draft.name} is not used: the manifest lists it, "
            "but the serving profile does not."
        )
        return None
    address = parse_address(name)
    is_same_repo = address is not None and address.repo.lower() == (run.draft.repo or "").lower()
    return _fetch_pinned_checkpoint(
        store, run.draft if is_same_repo else run.draft.model_copy(update={"repo": None}), name, recipe
    )


def _fetch_pinned_checkpoint(store: Store, pinned: SourceEntry, local: str | None, recipe: Recipe) -> Checkpoint:
    if not pinned.repo and not local:
        raise InputError(
            f"The draft model needs the tokenizer of {pinned.name}, which was a local folder and cannot be downloaded.",
            "Serve another profile, or release from a Hub repo.",
        )
    name = pinned.pinned or str(local)
    checkpoint = fetch_checkpoint(store, resolve_source(name, recipe.source))
    expected = {file.path: file.sha256 for file in pinned.files}
    if any(checkpoint.sha256[file] != expected.get(file) for file in checkpoint.source.weights):
        raise InputError(f"{name} has changed since the release was gated.", "Restore it, or run the release again.")
    return tidy_checkpoint(store, checkpoint, lambda: BASELINE_FORMAT.toolchain(Context(store, recipe)))


def _note_differences(run: RunEntry, version: str, target: str) -> None:
    if version != run.engine_version:
        progress.note(
            f"The release passed in {run.engine} {run.engine_version}, but this machine runs {version}. "
            f"{_GIVE_THE_RECIPE}"
        )
    if target != run.target:
        progress.note(
            f"The release was tested on {run.target}, so the server uses the flags for {run.target}, "
            f"although this machine is {target}."
        )
