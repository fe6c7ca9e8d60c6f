"""The recipe in vLLM's format that goes with a released checkpoint. It claims only what the gate saw."""

from datetime import UTC, datetime

from quantship.manifest.model import VariantEntry
from quantship.plan.request import Request
from quantship.profile.vllm_recipe import RecipeFacts, vllm_recipe
from quantship.source.hub import HubRepo
from quantship.toolchains.vllm import LOCK
from quantship.variant.modelopt.contents import CONFIG, read_export_contents
from quantship.variant.modelopt.export import Export

RECIPE_NAME = "vllm-recipe.yaml"


def serve_recipe(request: Request, export: Export, entry: VariantEntry) -> str:
    recipe, location, contents = request.recipe, request.source.location, read_export_contents(export)
    runs = [run for run in entry.runs if run.engine == "vllm"]
    passed_on = (runs[0].target,) if runs and recipe.gate.depth != "static" else ()
    facts = RecipeFacts(
        model=export.model,
        model_id=entry.folder or export.model,
        source_repo=location.id if isinstance(location, HubRepo) else None,
        variant=export.variant,
        scheme=contents.scheme,
        parameters=contents.parameters,
        size_bytes=export.size_bytes,
        context_tokens=contents.context_tokens,
        is_moe=contents.is_moe,
        vllm_version=runs[0].engine_version if runs else recipe.vllm.version or LOCK.version_of("vllm"),
        verified_targets=() if entry.w4a4_verified is False else passed_on,
        weights_only_targets=passed_on if entry.w4a4_verified is False else (),
        failed_profiles=tuple(run.profile.name for run in runs if run.verdict == "fail"),
        drafts={
            run.profile.speculative.mode: (run.draft.repo, run.draft.commit)
            for run in runs
            if run.profile.speculative and run.draft and run.draft.repo and run.draft.commit
        },
        # The day of the export, not today: a rerun must leave the release as it is.
        updated=datetime.fromtimestamp(export.files[CONFIG].path.stat().st_mtime, UTC).date(),
    )
    return vllm_recipe(facts, recipe.serve.vllm, recipe.targets)
