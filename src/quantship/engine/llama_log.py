"""Reads from llama-server's log why it did not start, and whether the file is at fault."""

import re

from quantship.engine.crash import is_crash, is_out_of_memory, telling_line, without_folders
from quantship.errors import BadArtifactError, InputError
from quantship.process import Job, describe_exit
from quantship.profile.profile import Profile
from quantship.variant.gguf.artifact import Artifact

# The most telling first.
_REFUSALS = (
    re.compile(r"error loading model.*"),
    re.compile(r"failed to initialize the context.*"),
    re.compile(r"chat template parsing error.*"),
    re.compile(r"failed to (?:load (?:multimodal )?model|create.context).*"),
)
_BAD_FLAG = re.compile(r"error: invalid argument.*|error while handling (?:argument|environment variable).*")
_DRAFT_FAILURE = re.compile(r"failed to (?:load|create) (?:draft|MTP).*", re.IGNORECASE)


def why_it_stopped(job: Job, status: int, artifact: Artifact, profile: Profile) -> Exception:
    output = "\n".join(job.last_lines(200))
    if is_out_of_memory(output):
        return job.failure("llama-server ran out of memory. Free some, or lower llama_cpp.gpu_layers.")
    if profile.inputs() and (refusal := _BAD_FLAG.search(output) or _DRAFT_FAILURE.search(output)):
        next_step = f"Correct serve.llama_cpp in the recipe. The whole output is in {job.log}"
        return InputError(f"llama-server refuses the profile {profile.name}.", next_step, refusal[0])
    refusal = next(filter(None, (pattern.search(output) for pattern in _REFUSALS)), None)
    if is_crash(status):
        reason = f"{describe_exit('it', status)} {telling_line(output)}".strip()
    elif status > 0 and refusal:
        reason = refusal[0]
    else:
        return job.failure(describe_exit("llama-server", status))
    for file in filter(None, (*artifact.files, artifact.projector)):
        reason = reason.replace(f"{file.path.parent}/", "")
    return BadArtifactError("load", f"llama-server cannot load it: {without_folders(reason)}")
