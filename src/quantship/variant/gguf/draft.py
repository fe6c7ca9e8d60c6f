"""Converts a draft model for llama-server."""

from quantship.process import Job
from quantship.profile.profile import Profile
from quantship.source.checkpoint import Checkpoint
from quantship.source.staging import staged
from quantship.store.step import Step
from quantship.store.store import Store
from quantship.target.lock import cores
from quantship.toolchains.llama_cpp import LlamaCpp
from quantship.variant.gguf.artifact import Artifact
from quantship.variant.gguf.convert import converter_inputs, run_converter

_DRAFT = "draft"


def convert_draft(
    store: Store, llama: LlamaCpp, draft: Checkpoint, target: Checkpoint | None, allow_code: bool
) -> Artifact:
    """A draft that is no whole model, as DFlash's are, takes the tokenizer of its `target`."""
    if draft.source.is_gguf:
        return Artifact(draft.name, _DRAFT, draft.weight_files)
    name = f"{draft.name}-{_DRAFT}.gguf"
    draft = draft.for_gguf

    def run(job: Job) -> None:
        with staged(draft, job.folder, allow_code) as view, staged(target or draft, job.folder, allow_code) as main:
            run_converter(job, llama, view, name, options=["--target-model-dir", main.folder] if target else [])

    inputs = {
        "source": draft.digest,
        "target": target.digest_without_weights if target else None,
        **converter_inputs(llama, draft.name, allow_code),
    }
    output = store.run(Step("convert", draft.name, _DRAFT, inputs, cores), run)
    return Artifact(draft.name, _DRAFT, (output.files[name],))


def needs_its_target(profile: Profile) -> bool:
    return profile.speculative is not None and profile.speculative.method not in ("draft_model", "draft-simple")
