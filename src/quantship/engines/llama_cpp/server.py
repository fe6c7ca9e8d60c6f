"""Serves a GGUF with llama-server, explains a failed start, and scores logits with llama.cpp's own tools."""

import os
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

from quantship.api.artifact import Artifact
from quantship.api.fidelity import CacheTypes, Control, FileAccess, FileContents, Reference, SourceComparison
from quantship.api.findings import Blame, Fidelity
from quantship.api.fine_tune import PredictsTopTokens, TopTokens, Window
from quantship.api.surprise import ChatFrame, Passage, ScoredText, ScoresPassages
from quantship.core import progress
from quantship.core.errors import BadArtifactError, InputError, ToolError
from quantship.core.locks import held_gpus
from quantship.core.machine import CPU
from quantship.core.process import Job, describe_exit
from quantship.core.store import Store
from quantship.corpus.text import Text
from quantship.engines.llama_cpp.flags import (
    LOSSY_FLAGS,
    context_flags,
    disables_gpus,
    plan_workload,
    read_cache_types,
    read_setting,
    read_template_setting,
    request_tokens,
    retrieval_flags,
    sets_placement,
)
from quantship.engines.llama_cpp.source_logits import compare_with_source
from quantship.formats.gguf import logits, surprise
from quantship.formats.gguf.artifact import Contents, GgufArtifact, blame_for_weights, read_contents, read_gguf
from quantship.formats.gguf.checks.vocabulary import find_forbidden_tokens
from quantship.formats.gguf.control import Mix, NoControlError, score_mix
from quantship.formats.gguf.memory import read_artifact_layout
from quantship.formats.gguf.placement import ModelPlacer
from quantship.formats.gguf.toolchain import LlamaCpp
from quantship.memory.split import Placement
from quantship.recipe.profile import Profile
from quantship.serving.dialect import APPLY_TEMPLATE, Dialect
from quantship.serving.launch import Address, Launch
from quantship.serving.owned import LiveServer, OwnedServer, find_error_line, is_crash, is_out_of_memory, strip_folders
from quantship.serving.server import Needs, Traits, read_flag_template, read_gguf_template
from quantship.source.checkpoint import Checkpoint
from quantship.source.task import read_gguf_retrieval

_LEAST_SERVED_TOKENS = 4096
_STOCK_TYPES = ("Q4_K_M", "Q4_0")
# A projector or draft model needs this multiple of its file size, with its caches and buffers.
_EXTRA_MODEL_FACTOR = 1.5
# Any other method goes to --spec-type as it is.
_SPECULATIVE_TYPES = {"ngram": "ngram-simple", "draft_model": "draft-simple"} | {
    method: f"draft-{method}" for method in ("mtp", "dflash", "dspark", "eagle3")
}
_BAD_TEMPLATE = re.compile(r"common_chat_templates_init: error: .*|chat template parsing error.*")
# The most specific pattern comes first.
_LOAD_ERRORS = (
    re.compile(r"error loading model.*"),
    re.compile(r"failed to initialize the context.*"),
    _BAD_TEMPLATE,
    re.compile(r"failed to (?:load (?:multimodal )?model|create.context).*"),
)
_PROFILE_ERRORS = (
    re.compile(r"error: invalid argument.*|error while handling (?:argument|environment variable).*"),
    re.compile(r"failed to (?:load|create) (?:draft|MTP).*", re.IGNORECASE),
    re.compile(r"(?:[KV] cache type|quantized V cache|V cache quantization) .*"),
)
_ASKED_BYTES = re.compile(r"buffer of size (\d+)")
_ASKED_MIB = re.compile(r"to allocate +([\d.]+) MB")
# Several times the cache of the largest model without grouped attention, at the gate's longest context.
_MAX_CACHE_BYTES = 1 << 39


class LlamaServer(OwnedServer, FileAccess, ScoresPassages, PredictsTopTokens):
    engine = "llama.cpp"
    dialect = Dialect(
        is_exact=True,
        # Its streams lack the ids of invisible tokens, so ask for whole answers and watch /slots for progress.
        extra_fields={"stream": False, "verbose": True, "return_tokens": True, "response_fields": ["tokens"]},
        no_cache_fields=lambda: {"cache_prompt": False},
        template_routes=(APPLY_TEMPLATE,),
        has_slots_route=True,
    )
    lossy_flags = LOSSY_FLAGS

    def __init__(
        self, llama: LlamaCpp, artifact: GgufArtifact, profile: Profile | None = None, draft: GgufArtifact | None = None
    ) -> None:
        if profile and llama.uses_gpu and disables_gpus(profile):
            llama = replace(llama, settings=llama.settings.model_copy(update={"gpu_layers": 0}))
        super().__init__(artifact.model, artifact.variant, profile or Profile(), llama.target)
        self.llama = llama
        self.artifact = artifact
        self.draft = draft
        self._placement: Placement | None = None
        self._is_placed = not sets_placement(self.profile)

    def traits(self) -> Traits:
        return self._traits

    def with_profile(self, profile: Profile) -> "LlamaServer":
        return LlamaServer(self.llama, self.artifact, profile, self.draft if profile.speculative else None)

    def with_forced_thinking(self) -> "LlamaServer | None":
        profile = self.profile
        is_set = (
            read_setting(profile, "REASONING") not in (None, "auto", "-1")
            or read_setting(profile, "THINK_BUDGET") == "0"
        )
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
        placer = self.placer(needs or Needs(_LEAST_SERVED_TOKENS, pictures=True))
        context: list[object] = []
        if not needs and llama.uses_gpu and placer.is_placed and read_setting(self.profile, "CTX_SIZE") is None:
            least_tokens = min(_LEAST_SERVED_TOKENS, self.traits().context_tokens or sys.maxsize)
            placer = placer.with_the_largest_context(least_tokens)
            context = ["--ctx-size", placer.load.context_tokens * placer.load.slots]
            if self._memory_grows_with_slots():
                # llama-server's default of four slots would not fit.
                context += ["--parallel", placer.load.slots]
        self._placement = placer.placement()
        command = [llama.tool("llama-server"), "--model", self.artifact.path]
        model = self.traits().retrieval
        command += retrieval_flags(model, self.profile, self.traits().context_tokens) if model else ["--jinja"]
        command += [*placer.flags(self._placement), *context]
        # With a projector, the server does not accept token ids as a prompt.
        if projector and (needs is None or needs.pictures):
            command += ["--mmproj", projector.path]
        env, key = {}, None
        if needs:
            command += [*context_flags(self.profile, needs), "--check-tensors"]
            # Turn off the prompt cache in RAM. A fork would reject an unknown flag, but ignores an unknown variable.
            env["LLAMA_ARG_CACHE_RAM"] = "0"
        elif key := os.environ.get("LLAMA_API_KEY"):
            env["LLAMA_API_KEY"] = key
        command += [*self._speculative_flags(), *self.profile.args]
        command += ["--alias", address.model_name, "--host", address.host, "--port", address.port]
        timeout = llama.settings.timeout_s, "llama_cpp.timeout_s"
        explain = partial(_explain_failed_start, artifact=self.artifact, profile=self.profile, for_the_gate=bool(needs))
        yield Launch("llama-server", command, env | placer.env() | self.profile.env, address, *timeout, explain, key)

    def placer(self, needs: Needs) -> ModelPlacer:
        others = (self.artifact.projector if needs.pictures else None, self.draft)
        other_bytes = round(_EXTRA_MODEL_FACTOR * sum(other.size_bytes for other in others if other))
        return ModelPlacer(self.llama, self.artifact, plan_workload(self.profile, needs), other_bytes, self._is_placed)

    def is_crowded(self, needs: Needs) -> bool:
        is_automatic = self.llama.settings.gpu_layers is None
        return bool(is_automatic and self._placement and not self._placement.fits and self.placer(needs).has_room())

    def has_room_for(self, needs: Needs) -> bool:
        return not self._is_placed or self.placer(needs).has_room()

    def gpu_use(self) -> tuple[int, float | None]:
        if placement := self._placement:
            return max(1, sum(bool(device.bytes) for device in placement.devices)), placement.offloaded_share
        if self.llama.uses_gpu:
            return len(held_gpus()) or 1, None
        return 0, None

    def needs_full_warm_up(self) -> bool:
        return self.target != CPU

    def foreign_tokens(self) -> Mapping[int, str]:
        return find_forbidden_tokens(self.artifact)

    def read_contents(self, artifact: Artifact | None = None) -> Contents:
        artifact = artifact or self.artifact
        assert isinstance(artifact, GgufArtifact)
        return read_contents(artifact)

    def compute_reference(self, store: Store, text: Text) -> Reference:
        self.stop()
        return logits.compute_reference(store, self.llama, self.artifact, text)

    def measure_fidelity(self, store: Store, reference: Reference, cache: CacheTypes | None = None) -> Fidelity:
        self.stop()
        return logits.measure_fidelity(store, self.llama, self.artifact, reference, cache)

    def read_cache_types(self) -> CacheTypes | None:
        return read_cache_types(self.profile)

    def measure_floor(
        self, store: Store, reference: Reference, file: FileContents, *, with_layers: bool = False
    ) -> Fidelity | None:
        # The types that only a fork knows are numbers here, which llama-quantize does not accept.
        if not all(name and name.isidentifier() for name in (file.embedding_type, file.output_type)):
            return None
        mix = Mix("Q8_0" if with_layers else self.artifact.variant, None, file.output_type, file.embedding_type)
        control = self._score_mix(store, reference, mix, self.artifact.size_bytes)
        return control.fidelity if control else None

    def measure_stock_quant(self, store: Store, reference: Reference, unlike: str) -> Control | None:
        mix = Mix(next(kind for kind in _STOCK_TYPES if kind != unlike))
        return self._score_mix(store, reference, mix, read_contents(self.artifact).parameters)

    def _score_mix(self, store: Store, reference: Reference, mix: Mix, most_bytes: int) -> Control | None:
        try:
            return score_mix(store, self.llama, self.artifact, reference, mix, most_bytes)
        except NoControlError as error:
            progress.note(str(error))
            return None

    def compare_with_source(
        self, store: Store, text: Text, checkpoint: Checkpoint, allow_code: bool
    ) -> SourceComparison:
        self.stop()
        return compare_with_source(store, self.llama, checkpoint, self.artifact, text, allow_code)

    def score_passages(
        self, store: Store, frame: ChatFrame, passages: Sequence[Passage], author: str
    ) -> list[ScoredText] | None:
        # The server stays up: another variant's thread may be using it.
        return surprise.score_passages(store, self.llama, self.artifact, frame, passages, author)

    @property
    def has_logits(self) -> bool:
        return self.llama.has_bindings

    def predict_top_tokens(self, store: Store, windows: Sequence[Window]) -> list[TopTokens]:
        self.stop()
        return logits.predict_top_tokens(store, self.llama, self.artifact, windows)

    def blame_for_weights(self) -> Blame:
        return blame_for_weights(self.artifact)

    @cached_property
    def _traits(self) -> Traits:
        contents, profile = read_contents(self.artifact), self.profile
        if model := read_gguf_retrieval(read_gguf(self.artifact)):
            return Traits(request_tokens(profile, contents.context_tokens), False, False, retrieval=model)
        own_template = read_flag_template(read_template_setting(profile))
        is_chat = contents.has_chat_template or bool(own_template)
        return Traits(
            request_tokens(profile, contents.context_tokens),
            is_chat,
            is_chat and self.artifact.projector is not None,
            own_template or read_gguf_template(self.artifact.path),
        )

    def _memory_grows_with_slots(self) -> bool:
        """Whether the model has recurrent or sliding-window layers, which need memory for each slot in any case."""
        layers = read_artifact_layout(self.artifact).layers
        return any(layer.recurrence or (layer.attention and layer.attention.window_tokens) for layer in layers)

    def _lock_device(self, needs: Needs) -> AbstractContextManager[None]:
        return self.placer(needs).device()

    def _can_serve(self, started_for: Needs, needs: Needs) -> bool:
        """A server with a larger KV cache is reused only if that cache pushed no layers off the GPUs."""
        return started_for == needs or (started_for.covers(needs) and (not self._placement or self._placement.fits))

    def _start(self, job: Job, needs: Needs) -> LiveServer:
        try:
            return super()._start(job, needs)
        except ToolError as error:
            if not self._placement or "ran out of memory" not in error.cause:
                raise
        progress.note(
            f"{self.label} ran out of memory with the planned GPU split. Retrying with llama-server's default."
        )
        self.stop()
        self._is_placed = False
        return super()._start(job, needs)

    def _speculative_flags(self) -> list[object]:
        if not (speculative := self.profile.speculative):
            return []
        kind = _SPECULATIVE_TYPES.get(speculative.method, speculative.method)
        flags: list[object] = ["--spec-type", kind, "--spec-draft-n-max", speculative.tokens]
        if speculative.method == "ngram":
            # llama-server drafts nothing if the draft is shorter than the n-gram that it looks up.
            size = speculative.tokens
            flags += ["--spec-ngram-simple-size-n", min(size, 3), "--spec-ngram-simple-size-m", size]
        if self.draft:
            flags += ["--model-draft", self.draft.path]
        return flags


def _explain_failed_start(
    job: Job, status: int, artifact: GgufArtifact, profile: Profile, for_the_gate: bool
) -> Exception:
    """Read from llama-server's log why it did not start, and whether the file is at fault."""
    output = "\n".join(job.last_lines(200))
    if is_out_of_memory(output):
        asked = [*map(float, _ASKED_BYTES.findall(output)), *(float(n) * 2**20 for n in _ASKED_MIB.findall(output))]
        is_our_size = for_the_gate and not read_setting(profile, "CTX_SIZE") and not read_setting(profile, "N_PARALLEL")
        if is_our_size and max(asked, default=0) > 4 * artifact.size_bytes + _MAX_CACHE_BYTES:
            reason = f"its header asks for {max(asked) / 2**30:,.0f} GiB, far too much for a file of its size."
            return BadArtifactError("load", f"llama-server cannot load the file: {reason}")
        return job.failure(
            "llama-server ran out of memory. Free some memory, or lower llama_cpp.gpu_layers in the recipe."
        )
    profile_errors = (*_PROFILE_ERRORS, _BAD_TEMPLATE) if read_template_setting(profile) else _PROFILE_ERRORS
    if profile.inputs() and (refusal := _search_in_order(profile_errors, output)):
        next_step = f"Correct serve.llama_cpp in the recipe. The whole output is in {job.log}"
        return InputError(f"llama-server refuses the flags of the profile {profile.name}.", next_step, refusal[0])
    refusal = _search_in_order(_LOAD_ERRORS, output)
    if is_crash(status):
        reason = f"{describe_exit('the server', status)} {find_error_line(output)}".strip()
    elif status > 0 and refusal:
        reason = refusal[0].replace("common_chat_templates_init: error", "its chat template cannot be parsed")
    else:
        return job.failure(describe_exit("llama-server", status))
    for file in filter(None, (*artifact.files, artifact.projector)):
        reason = reason.replace(f"{file.path.parent}/", "")
    return BadArtifactError("load", f"llama-server cannot load the file: {strip_folders(reason)}")


def _search_in_order(patterns: Sequence[re.Pattern[str]], output: str) -> re.Match[str] | None:
    return next(filter(None, (pattern.search(output) for pattern in patterns)), None)
