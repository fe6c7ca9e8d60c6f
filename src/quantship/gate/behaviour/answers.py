"""Puts single questions to a served model."""

import zlib
from collections.abc import Sequence
from functools import partial
from typing import Any

from quantship.engine.dialect import CHAT, COMPLETION
from quantship.gate.behaviour.material import filler
from quantship.gate.behaviour.probes import FILLER, Probe
from quantship.gate.behaviour.talk import Talk, is_too_long
from quantship.gate.transcript import Answer

# A sound base model that is decoded greedily loops or floods on most prompts, which would hide a broken one.
_BASE_MODEL_TEMPERATURE = 1.0
_BASE_MODEL_FACT_TOKENS = 8


def answer_jobs(probes: Sequence[Probe], sample: int, is_chat: bool) -> list[partial[Answer | None]]:
    return [partial(_ask, probe=probe, sample=sample, is_chat=is_chat) for probe in probes]


def sampling(probe: Probe, sample: int, temperature: float, seed: int) -> dict[str, Any]:
    """An engine takes what is left out from the model's own settings, and from the profile."""
    if sample:
        # Probes with one seed would share their draws, and count as more evidence than they are.
        return {"seed": zlib.crc32(f"{probe.name} {sample} {seed}".encode()) >> 1}
    return {"temperature": temperature, "top_k": 40, "top_p": 0.95, "min_p": 0, "seed": seed}


def _ask(talk: Talk, probe: Probe, sample: int, is_chat: bool) -> Answer | None:
    prompt = (probe.ask if is_chat else probe.lead) or ""
    prompt = prompt.replace(FILLER, filler(probe.filler_tokens)) if probe.filler_tokens else prompt
    max_tokens = probe.max_tokens or talk.settings.answer_tokens
    if is_chat:
        parts = [{"type": "image_url", "image_url": {"url": probe.image}}, {"type": "text", "text": prompt}]
        system = [{"role": "system", "content": probe.system}] if probe.system else []
        messages = [*system, {"role": "user", "content": parts if probe.image else prompt}]
        reply = talk.turn(
            CHAT, {"messages": messages, **sampling(probe, sample, probe.temperature, talk.settings.seed)}, max_tokens
        )
    else:
        temperature = probe.temperature or (0 if probe.expect else _BASE_MODEL_TEMPERATURE)
        max_tokens = _BASE_MODEL_FACT_TOKENS if probe.expect and not probe.decisive else max_tokens
        reply = talk.turn(
            COMPLETION, {"prompt": prompt, **sampling(probe, sample, temperature, talk.settings.seed)}, max_tokens
        )
    if is_too_long(reply):
        return None
    return Answer(
        probe=probe.name,
        sample=sample,
        prompt=prompt,
        text=reply.content,
        reasoning=reply.reasoning,
        tokens=reply.tokens,
        finish_reason=reply.finish_reason,
        error=reply.error,
        is_chat=is_chat,
        token_ids=reply.token_ids,
    )
