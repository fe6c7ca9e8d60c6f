"""llama-server."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property, partial
from pathlib import Path

from quantship.engine.client import Client
from quantship.engine.launch import Address, Launch
from quantship.engine.llama_flags import context_flags, request_tokens, setting
from quantship.engine.llama_log import why_it_stopped
from quantship.engine.owned import OwnedServer
from quantship.engine.server import Needs, Traits
from quantship.engine.templates import template_in_gguf, template_of_flag
from quantship.profile.profile import Profile
from quantship.toolchains.llama_cpp import LlamaCpp
from quantship.variant.gguf.artifact import Artifact, read_contents

# Any other method goes to --spec-type as it is.
_SPECULATIVE_TYPES = {"ngram": "ngram-simple", "draft_model": "draft-simple"} | {
    method: f"draft-{method}" for method in ("mtp", "dflash", "dspark", "eagle3")
}


class LlamaServer(OwnedServer):
    engine = "llama.cpp"

    def __init__(
        self, llama: LlamaCpp, artifact: Artifact, profile: Profile | None = None, draft: Artifact | None = None
    ) -> None:
        super().__init__(artifact.model, artifact.variant, profile or Profile(), llama.target)
        self.llama = llama
        self.artifact = artifact
        self.draft = draft

    def traits(self) -> Traits:
        return self._traits

    def with_profile(self, profile: Profile) -> "LlamaServer":
        return LlamaServer(self.llama, self.artifact, profile, self.draft if profile.speculative else None)

    def forcing_thinking(self) -> "LlamaServer | None":
        profile = self.profile
        is_set = setting(profile, "REASONING") not in (None, "auto", "-1") or setting(profile, "THINK_BUDGET") == "0"
        if is_set or self._sets_template_thinking():
            return None
        is_older = self.llama.settings.is_fork and "--reasoning " not in self.llama.usage("llama-server")
        flags = ("--chat-template-kwargs", '{"enable_thinking": true}') if is_older else ("--reasoning", "on")
        return self.with_profile(self._thinking_profile(flags))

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
            *((*context_flags(self.profile, needs), "--check-tensors") if needs else ()),
            *self._speculative_flags(),
            *self.profile.args,
            *("--alias", address.model_name, "--host", address.host, "--port", address.port),
        ]
        key = None if needs else os.environ.get("LLAMA_API_KEY")
        # No prompt cache in memory. As a variable, since a fork would refuse a flag that it does not know.
        env = {"LLAMA_ARG_CACHE_RAM": "0"} if needs else {"LLAMA_API_KEY": key} if key else {}
        timeout = llama.settings.timeout_s, "llama_cpp.timeout_s"
        explain = partial(why_it_stopped, artifact=self.artifact, profile=self.profile, for_the_gate=bool(needs))
        yield Launch("llama-server", command, env | self.profile.env, address, *timeout, explain, key)

    def chat_tokens(self, client: Client, prompt: str) -> list[int]:
        text = client.post("/apply-template", {"messages": [{"role": "user", "content": prompt}]})["prompt"]
        return client.tokenize(text, add_special=True)

    @cached_property
    def _traits(self) -> Traits:
        contents, profile = read_contents(self.artifact), self.profile
        own_template = template_of_flag(setting(profile, "CHAT_TEMPLATE_FILE") or setting(profile, "CHAT_TEMPLATE"))
        is_chat = contents.has_chat_template or bool(own_template)
        return Traits(
            request_tokens(profile, contents.context_tokens),
            is_chat,
            is_chat and self.artifact.projector is not None,
            own_template or template_in_gguf(self.artifact.path),
        )

    def _device(self) -> AbstractContextManager[None]:
        return self.llama.exclusive()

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
