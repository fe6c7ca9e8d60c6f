"""llama-server. It starts in seconds, so each measurement gets one of its own."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from quantship.engine.client import Client
from quantship.engine.launch import Address, Launch, private_address, started
from quantship.engine.server import Needs, Server, Traits
from quantship.errors import BadArtifactError, InputError
from quantship.process import Job, describe_exit
from quantship.profile.profile import Profile
from quantship.toolchains.llama_cpp import LlamaCpp
from quantship.variant.gguf.artifact import Artifact, read_contents

_LOAD_FAILURE = re.compile(r"error loading model.*|failed to load (?:multimodal )?model.*")
_OUT_OF_MEMORY = re.compile(r"(failed|unable) to allocate|out of memory|cannot allocate|bad_alloc", re.IGNORECASE)
_BAD_FLAG = re.compile(r"error: invalid argument.*|error while handling argument.*")
_DRAFT_FAILURE = re.compile(r"failed to (?:load|create) (?:draft|MTP).*", re.IGNORECASE)
# Any other method goes to --spec-type as it is.
_SPECULATIVE_TYPES = {"ngram": "ngram-simple", "draft_model": "draft-simple"} | {
    method: f"draft-{method}" for method in ("mtp", "dflash", "dspark", "eagle3")
}


class LlamaServer(Server):
    engine = "llama.cpp"

    def __init__(
        self, llama: LlamaCpp, artifact: Artifact, profile: Profile | None = None, draft: Artifact | None = None
    ) -> None:
        super().__init__(artifact.model, artifact.variant, profile or Profile(), llama.target)
        self.llama = llama
        self.artifact = artifact
        self.draft = draft

    def traits(self) -> Traits:
        contents = read_contents(self.artifact)
        can_see = self.artifact.projector is not None and contents.has_chat_template
        return Traits(contents.context_tokens, contents.has_chat_template, can_see)

    def inputs(self) -> dict[str, object]:
        optional = {
            "projector": self.artifact.projector.sha256 if self.artifact.projector else None,
            "profile": self.profile.inputs(),
            "draft": self.draft.digest if self.draft else None,
        }
        present = {name: value for name, value in optional.items() if value}
        return {"file": self.artifact.digest, **self.llama.runtime_inputs, **present}

    @contextmanager
    def launch(self, address: Address, scratch: Path, needs: Needs | None) -> Iterator[Launch]:
        llama, projector = self.llama, self.artifact.projector
        command = [
            llama.tool("llama-server"),
            *("--model", self.artifact.path, "--jinja", *llama.runtime_flags),
            # With a projector, the server takes no token ids.
            *(("--mmproj", projector.path) if projector and (needs is None or needs.pictures) else ()),
            *(("--ctx-size", needs.context_tokens, "--parallel", 1, "--check-tensors") if needs else ()),
            *self._speculative_flags(),
            *self.profile.args,
            *("--alias", address.model_name, "--host", address.host, "--port", address.port),
        ]
        key = None if needs else os.environ.get("LLAMA_API_KEY")
        # No prompt cache in memory. As a variable, since a fork would refuse a flag that it does not know.
        env = {"LLAMA_ARG_CACHE_RAM": "0"} if needs else {"LLAMA_API_KEY": key} if key else {}
        timeout = llama.settings.timeout_s, "llama_cpp.timeout_s"
        yield Launch("llama-server", command, env | self.profile.env, address, *timeout, self._explain, key)

    @contextmanager
    def running(self, job: Job, needs: Needs) -> Iterator[Client]:
        with (
            self.llama.exclusive(),
            self.launch(private_address(), job.folder, needs) as launch,
            started(job, launch) as running,
            running.watched() as client,
        ):
            yield client

    def chat_tokens(self, client: Client, prompt: str) -> list[int]:
        text = client.post("/apply-template", {"messages": [{"role": "user", "content": prompt}]})["prompt"]
        return client.tokenize(text, add_special=True)

    def _speculative_flags(self) -> list[object]:
        if not (speculative := self.profile.speculative):
            return []
        kind = _SPECULATIVE_TYPES.get(speculative.method, speculative.method)
        flags: list[object] = ["--spec-type", kind, "--spec-draft-n-max", speculative.tokens]
        if speculative.method == "ngram":
            # It drafts nothing where the draft is to be shorter than the pattern that it looks up.
            size = speculative.tokens
            flags += ["--spec-ngram-simple-size-n", min(size, 3), "--spec-ngram-simple-size-m", size]
        return [*flags, *(("--model-draft", self.draft.path) if self.draft else ())]

    def _explain(self, job: Job, status: int) -> Exception:
        output = "\n".join(job.last_lines(200))
        if _OUT_OF_MEMORY.search(output):
            return job.failure("llama-server ran out of memory. Free some, or lower llama_cpp.gpu_layers.")
        if self.profile.inputs() and (refusal := _BAD_FLAG.search(output) or _DRAFT_FAILURE.search(output)):
            next_step = f"Correct serve.llama_cpp in the recipe. The whole output is in {job.log}"
            return InputError(f"llama-server refuses the profile {self.profile.name}.", next_step, refusal[0])
        if status > 0 and (refusal := _LOAD_FAILURE.search(output)):
            # The message is published, so the folders go.
            quote = refusal[0]
            for file in filter(None, (*self.artifact.files, self.artifact.projector)):
                quote = quote.replace(f"{file.path.parent}/", "")
            return BadArtifactError("load", f"llama-server cannot load it: {quote}")
        return job.failure(describe_exit("llama-server", status))
