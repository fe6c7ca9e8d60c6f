"""Puts the probes to a served model."""

import functools
from typing import Any

import yaml
from pydantic import TypeAdapter

from quantship.engine.client import Client, RequestRefusedError
from quantship.engine.server import Needs, Server
from quantship.errors import InputError, did_you_mean
from quantship.files import sha256_json
from quantship.frozen import Frozen
from quantship.gate.report import Answer
from quantship.locations import CONFIGS
from quantship.process import Job
from quantship.recipe.model import GateSettings
from quantship.store.store import Store
from quantship.text_files import read_text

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


def chosen_probes(settings: GateSettings) -> list[Probe]:
    known = load_probes()
    for name in settings.probes or ():
        if name not in known:
            raise InputError(f"There is no probe {name}.", f"{did_you_mean(name, known)}There are: {', '.join(known)}.")
    probes = [probe for probe in known.values() if not settings.probes or probe.name in settings.probes]
    if all(probe.image for probe in probes):
        raise InputError("gate.probes names pictures only, which most models cannot see.", "Add a probe of text.")
    return probes


def needs_of(server: Server, settings: GateSettings, *, pictures: bool = False) -> Needs:
    wanted = max(_CONTEXT_TOKENS, 2 * settings.answer_tokens)
    return Needs(min(wanted, server.traits().context_tokens or wanted), pictures)


def collect_answers(store: Store, server: Server, settings: GateSettings) -> tuple[Answer, ...]:
    traits = server.traits()
    probes = [probe for probe in chosen_probes(settings) if traits.can_see or not probe.image]

    def run(job: Job) -> None:
        answers = []
        with server.running(job, needs_of(server, settings, pictures=True)) as client:
            job.activity.total = len(probes)
            for probe in probes:
                answers.append(ask(client, probe, traits.is_chat, settings.answer_tokens))
                job.activity.advance()
        (job.folder / "answers.json").write_bytes(_ANSWERS.dump_json(tuple(answers), indent=2))

    inputs = {
        "probes": sha256_json([probe.model_dump() for probe in probes]),
        "answer tokens": settings.answer_tokens,
        "method": 1,
    }
    output = store.run(server.step("answers", inputs), run)
    return _ANSWERS.validate_json(output.files["answers.json"].path.read_bytes())


def ask(client: Client, probe: Probe, is_chat: bool, max_tokens: int) -> Answer:
    prompt = probe.ask if is_chat else probe.lead
    temperature = probe.temperature if is_chat else _BASE_MODEL_TEMPERATURE
    # Spelled out, since an engine takes what is left out from the model's own settings.
    sampling = {"temperature": temperature, "top_k": 40, "top_p": 0.95, "min_p": 0, "seed": 0}
    request: dict[str, Any] = {"max_tokens": max_tokens, **sampling}
    try:
        if is_chat:
            parts = [{"type": "image_url", "image_url": {"url": probe.image}}, {"type": "text", "text": prompt}]
            request["messages"] = [{"role": "user", "content": parts if probe.image else prompt}]
            response = client.post("/v1/chat/completions", request)
            message = response["choices"][0]["message"]
            reasoning = message.get("reasoning_content") or message.get("reasoning")
            text = "\n".join(filter(None, (reasoning, message.get("content"))))
        else:
            response = client.post("/v1/completions", request | {"prompt": prompt})
            text = response["choices"][0]["text"]
    except RequestRefusedError as error:
        return Answer(probe=probe.name, prompt=prompt, text="", tokens=0, finish_reason=None, error=str(error))
    tokens, finish_reason = response["usage"]["completion_tokens"], response["choices"][0]["finish_reason"]
    return Answer(probe=probe.name, prompt=prompt, text=text, tokens=tokens, finish_reason=finish_reason)
