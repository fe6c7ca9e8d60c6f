"""The recipe in vLLM's format that goes with a released checkpoint. It claims only what the gate saw."""

from datetime import UTC, datetime

from quantship.gate.coverage import ran_native_fp4
from quantship.manifest.model import Manifest, RunEntry, VariantEntry
from quantship.profile.profile import profiles_for
from quantship.profile.vllm_recipe import RecipeFacts, vllm_recipe
from quantship.recipe.model import Recipe
from quantship.toolchains.vllm import LOCK
from quantship.variant.modelopt.contents import CONFIG, read_export_contents
from quantship.variant.modelopt.export import Export


def serve_recipe(manifest: Manifest, export: Export, entry: VariantEntry, recipe: Recipe | None = None) -> str:
    """Without `recipe` it takes the manifest's, in which a local file cannot be told from any other word."""
    recipe = recipe or _serving_part(manifest)
    contents, runs = read_export_contents(export), [run for run in entry.runs if run.engine == "vllm"]

    def is_whole(run: RunEntry) -> bool:
        return contents.scheme != "W4A4" or ran_native_fp4(manifest.machine_of(run), run.kernels)

    def has_todays_flags(run: RunEntry) -> bool:
        return run.profile in (each.public() for each in profiles_for(recipe.serve.vllm, entry.name, run.target))

    failed_on = {run.target for run in runs if run.profile.required and run.verdict == "fail"}
    passed = [run for run in runs if run.verdict == "pass" and run.target not in failed_on and run.speed]
    # An earlier release may have run other flags, or another vLLM.
    passed = [run for run in passed if has_todays_flags(run) and run.engine_version == runs[0].engine_version]
    first = next(profiles_for(recipe.serve.vllm, entry.name, None)).name
    verified = tuple(dict.fromkeys(run.target for run in passed if is_whole(run)))
    facts = RecipeFacts(
        model=export.model,
        model_id=manifest.publication.repo if manifest.publication else entry.folder or export.model,
        source_repo=manifest.source.repo,
        variant=export.variant,
        scheme=contents.scheme,
        parameters=contents.parameters,
        size_bytes=export.size_bytes,
        context_tokens=contents.context_tokens,
        is_moe=contents.is_moe,
        vllm_version=runs[0].engine_version if runs else recipe.vllm.version or LOCK.version_of("vllm"),
        verified_targets=verified,
        weights_only_targets=tuple(dict.fromkeys(run.target for run in passed if run.target not in verified)),
        failed_profiles=tuple(
            dict.fromkeys(r.profile.name for r in runs if r.verdict == "fail" and r.profile.name != first)
        ),
        drafts={
            run.profile.speculative.mode: (run.draft.repo, run.draft.commit)
            for run in runs
            if run.profile.speculative and run.draft and run.draft.repo and run.draft.commit
        },
        # The day of the export, not today: a rerun must leave the release as it is.
        updated=datetime.fromtimestamp(export.files[CONFIG].path.stat().st_mtime, UTC).date(),
        names_local_files=any(run.names_local_files for run in runs),
    )
    return vllm_recipe(facts, recipe.serve.vllm, recipe.targets)


def _serving_part(manifest: Manifest) -> Recipe:
    sections = {key: manifest.recipe.get(key) for key in ("serve", "targets")}
    return Recipe.model_validate(sections | {"vllm": {"version": manifest.recipe.get("vllm", {}).get("version")}})
