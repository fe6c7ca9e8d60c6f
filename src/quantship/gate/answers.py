"""Puts the probes to a served model."""

import functools
from typing import Any

import yaml
from pydantic import TypeAdapter

from quantship.engine.client import Client, RequestRefusedError
from quantship.engine.llama_server import serve
from quantship.files import sha256_json
from quantship.frozen import Frozen
from quantship.gate.report import Answer
from quantship.locations import CONFIGS
from quantship.process import Job
from quantship.store.step import Step
from quantship.store.store import Store
from quantship.text_files import read_text
from quantship.toolchains.llama_cpp import LlamaCpp
from quantship.variant.gguf.artifact import Artifact, Contents

_ANSWER_TOKENS = 128
_CONTEXT_TOKENS = 4096  # room for a long system prompt, or for a picture
# A sound base model that is decoded greedily loops or floods on most prompts, which would hide a broken one.
_BASE_MODEL_TEMPERATURE = 1.0
_ANSWERS = TypeAdapter(tuple[Answer, ...])


class Probe(Frozen):
    name: str
    ask: str
    lead: str
    temperature: float = 0
    prose: bool = True
    image: str | None = None


@functools.cache
def load_probes() -> dict[str, Probe]:
    entries = yaml.safe_load(read_text(CONFIGS / "probes" / "answers.yaml"))
    return {probe.name: probe for probe in map(Probe.model_validate, entries)}


def collect_answers(store: Store, llama: LlamaCpp, artifact: Artifact, contents: Contents) -> tuple[Answer, ...]:
    can_see = artifact.projector is not None and contents.has_chat_template
    probes = [probe for probe in load_probes().values() if can_see or not probe.image]

    def run(job: Job) -> None:
        answers = []
        with serve(job, llama, artifact, min(_CONTEXT_TOKENS, contents.context_tokens or _CONTEXT_TOKENS)) as client:
            job.activity.total = len(probes)
            for probe in probes:
                answers.append(ask(client, probe, contents.has_chat_template))
                job.activity.advance()
        (job.folder / "answers.json").write_bytes(_ANSWERS.dump_json(tuple(answers), indent=2))

    inputs = {
        "file": artifact.digest,
        "projector": artifact.projector.sha256 if artifact.projector else None,
        "probes": sha256_json([probe.model_dump() for probe in probes]),
        "method": 1,
        **llama.runtime_inputs,
    }
    output = store.run(Step("answers", artifact.model, artifact.variant, inputs), run)
    return _ANSWERS.validate_json(output.files["answers.json"].path.read_bytes())


def ask(client: Client, probe: Probe, is_chat: bool) -> Answer:
    prompt = probe.ask if is_chat else probe.lead
    temperature = probe.temperature if is_chat else _BASE_MODEL_TEMPERATURE
    # Spelled out, since an engine takes what is left out from the model's own settings.
    sampling = {"temperature": temperature, "top_k": 40, "top_p": 0.95, "min_p": 0, "seed": 0}
    request: dict[str, Any] = {"max_tokens": _ANSWER_TOKENS, **sampling}
    try:
        if is_chat:
            parts = [{"type": "image_url", "image_url": {"url": probe.image}}, {"type": "text", "text": prompt}]
            request["messages"] = [{"role": "user", "content": parts if probe.image else prompt}]
            response = client.post("/v1/chat/completions", request)
            message = response["choices"][0]["message"]
            text = "\n".join(filter(None, (message.get("reasoning_content"), message.get("content"))))
        else:
            response = client.post("/v1/completions", request | {"prompt": prompt})
            text = response["choices"][0]["text"]
    except RequestRefusedError as error:
        return Answer(probe=probe.name, prompt=prompt, text="", tokens=0, finish_reason=None, error=str(error))
    tokens, finish_reason = response["usage"]["completion_tokens"], response["choices"][0]["finish_reason"]
    return Answer(probe=probe.name, prompt=prompt, text=text, tokens=tokens, finish_reason=finish_reason)
