"""vLLM. It takes minutes to start, so it starts when a measurement first needs it, and stays up while it is in use."""

import json
import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

from quantship.engine.client import Client
from quantship.engine.launch import ALL_INTERFACES, Address, Launch, Running, private_address, started
from quantship.engine.server import Needs, Server, Traits
from quantship.engine.vllm_log import LOGGING_CONFIG, kernels_in, why_it_stopped
from quantship.files import locked, sha256_json
from quantship.locations import home_folder
from quantship.process import LOOPBACK, Job
from quantship.profile.profile import Profile
from quantship.recipe.model import Recipe
from quantship.source.checkpoint import Checkpoint
from quantship.source.staging import staged
from quantship.target.catalog import target_of
from quantship.target.lock import exclusive
from quantship.target.machine import this_machine
from quantship.toolchains.vllm import Vllm
from quantship.variant.modelopt.contents import read_export_contents
from quantship.variant.modelopt.export import Export
from quantship.variant.names import BASELINE

_API_KEY = "VLLM_API_KEY"


def _is_text_only(profile: Profile) -> bool:
    limits = profile.value_of("--limit-mm-per-prompt") or ""
    no_images = profile.value_of("--limit-mm-per-prompt.image") == "0" or re.search(r'"image": *0\b', limits)
    return bool(no_images) or profile.value_of("--language-model-only") is not None


class VllmServer(Server):
    engine = "vllm"

    def __init__(
        self,
        vllm: Vllm,
        weights: Export | Checkpoint,
        recipe: Recipe,
        profile: Profile,
        draft: Checkpoint | None = None,
    ) -> None:
        model, variant = (weights.model, weights.variant) if isinstance(weights, Export) else (weights.name, BASELINE)
        super().__init__(model, variant, profile, target_of(this_machine()))
        self.vllm = vllm
        self.weights = weights
        self.recipe = recipe
        self.draft = draft
        self._open = ExitStack()
        self._running: Running | None = None

    def traits(self) -> Traits:
        if isinstance(self.weights, Export):
            contents = read_export_contents(self.weights)
            context_tokens, is_chat, has_vision = (
                contents.context_tokens,
                contents.has_chat_template,
                contents.has_vision,
            )
        else:
            source = self.weights.source
            context_tokens, is_chat, has_vision = (
                source.context_tokens,
                self.weights.has_chat_template,
                source.has_vision,
            )
        return Traits(context_tokens, is_chat, is_chat and has_vision and not _is_text_only(self.profile))

    def inputs(self) -> dict[str, object]:
        machine = this_machine()
        inherited = {name: value for name, value in os.environ.items() if name.startswith("VLLM_") and name != _API_KEY}
        return {
            "file": self.weights.digest,
            "engine": self.vllm.key,
            "hardware": [machine.cpu, machine.cores, [gpu.name for gpu in machine.gpus]],
            "profile": self.profile.inputs(),
            "draft": self.draft.digest if self.draft else None,
            "allow_code": self.recipe.source.allow_code,
            "VLLM_ variables": sha256_json(inherited),
        }

    @contextmanager
    def launch(self, address: Address, scratch: Path, needs: Needs | None) -> Iterator[Launch]:
        allow_code, profile = self.recipe.source.allow_code, self.profile
        with ExitStack() as stack:

            def view_of(weights: Export | Checkpoint) -> Path:
                """The source and a draft are staged, so that their code is not there to be run."""
                if isinstance(weights, Export):
                    return weights.folder
                return stack.enter_context(staged(weights, scratch, allow_code)).folder

            folder, draft = view_of(self.weights), view_of(self.draft) if self.draft else None
            key = "" if needs else os.environ.get(_API_KEY, "")
            env = {_API_KEY: key} | ({} if allow_code else {"HF_HUB_OFFLINE": "1"})
            arguments = ["serve", str(folder), *profile.args]
            if profile.speculative:
                arguments += profile.speculative.vllm_args(str(draft) if draft else None)
            if needs:
                (scratch / "logging.json").write_text(json.dumps(LOGGING_CONFIG))
                env |= {"VLLM_LOGGING_CONFIG_PATH": str(scratch / "logging.json"), "VLLM_CONFIGURE_LOGGING": "1"}
                # Its workers talk to each other on the machine's public address otherwise.
                env["VLLM_HOST_IP"] = os.environ.get("VLLM_HOST_IP", LOOPBACK)
                arguments.append("--enable-prompt-tokens-details")
            # A container's own loopback cannot be published.
            host = ALL_INTERFACES if self.vllm.origin.image else address.host
            arguments += ["--served-model-name", address.model_name, "--host", host, "--port", str(address.port)]
            mounts = [scratch, *([folder] if isinstance(self.weights, Export) else [])]
            command, env = stack.enter_context(
                self.vllm.command(arguments, env=env | profile.env, mounts=mounts, port=address.port, host=address.host)
            )
            explain = partial(why_it_stopped, version=self.vllm.version, folder=folder, has_draft=draft is not None)
            yield Launch("vLLM", command, env, address, self.recipe.vllm.timeout_s, "vllm.timeout_s", explain, key)

    @contextmanager
    def running(self, job: Job, needs: Needs) -> Iterator[Client]:
        try:
            self._running = self._running or self._start(job, needs)
            with self._running.watched() as client:
                yield client
        except BaseException:
            self._stop()
            raise

    def chat_tokens(self, client: Client, prompt: str) -> list[int]:
        return list(client.post("/tokenize", {"messages": [{"role": "user", "content": prompt}]})["tokens"])

    def kernels(self) -> tuple[str, ...]:
        return kernels_in(self._running.job.log.read_text(errors="replace")) if self._running else ()

    @contextmanager
    def in_use(self) -> Iterator[None]:
        # It holds the device between steps. Another run must not hold one of those steps while it waits for that.
        with locked(self._log.with_suffix(""), f"finish {self.label}"):
            try:
                yield
            finally:
                self._stop()

    @property
    def _log(self) -> Path:
        return home_folder() / "logs" / "vllm" / f"{self.step('serve', {}).folder_name}.log"

    def _stop(self) -> None:
        self._running = None
        self._open.close()

    def _start(self, job: Job, needs: Needs) -> Running:
        """In a folder and with a log of its own, since it outlives the step that starts it."""
        self._open.enter_context(exclusive(uses_gpu=bool(this_machine().gpus)))
        log = self._log
        log.parent.mkdir(parents=True, exist_ok=True)
        log.write_bytes(b"")
        scratch = Path(self._open.enter_context(tempfile.TemporaryDirectory(prefix="quantship-vllm-")))
        launch = self._open.enter_context(self.launch(private_address(), scratch, needs))
        job.activity.detail = "starting vLLM"
        running = self._open.enter_context(started(Job(scratch, log, job.activity), launch))
        job.activity.detail = ""
        return running
