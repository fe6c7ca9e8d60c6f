"""Samples the source's answers in transformers. Each answer has its own seed, so they are independent.

The answers advance together, so each layer is read once for each position.
"""

from pathlib import Path
from typing import Any

import torch
import transformers

from quantship.corpus.scripts import render_corpus
from quantship.parity.scripts.render_chats import apply_template, choose_message_format
from quantship.source.scripts import source_model
from quantship.source.scripts.layered_model import open_layered


class NotFiniteError(Exception):
    pass


def require_finite(_: Any, scores: Any) -> Any:
    if not torch.isfinite(scores.max()):
        raise NotFiniteError
    return scores


def prompt_ids(tokenizer: Any, prompt: str, is_chat: bool) -> list[int]:
    if not (is_chat and tokenizer.chat_template):
        return list(tokenizer.encode(prompt))
    shape = {
        "messages": [{"role": "user", "content": prompt}],
        "tools": [],
        "thinking": None,
        "pieces": [prompt.strip()],
    }
    text = apply_template(tokenizer, choose_message_format(tokenizer, shape), shape)
    return list(tokenizer.encode(text, add_special_tokens=False))


def work(checkpoint: Path, request: dict[str, Any]) -> dict[str, Any]:
    tokenizer = render_corpus.load_tokenizer(checkpoint, request["allow_code"])
    layered = open_layered(checkpoint, request)
    model = layered.model
    # The other answers draw their tokens while a forward pass waits for a layer.
    gpus = [layered.device] if layered.device.type == "cuda" else []
    model.forward = torch.random.fork_rng(gpus)(model.forward)
    declared = model.generation_config.eos_token_id
    stops = sorted({tokenizer.eos_token_id, *(declared if isinstance(declared, list) else [declared])} - {None})
    # Replace the checkpoint's settings, whose repetition penalties would hide a loop.
    model.generation_config = transformers.GenerationConfig(
        do_sample=True, eos_token_id=stops or None, pad_token_id=stops[0] if stops else 0, **request["sampling"]
    )
    context = getattr(model.config.get_text_config(), "max_position_embeddings", None)

    def answer(number: int) -> str:
        prompt = request["prompts"][number]
        ids = torch.tensor([prompt_ids(tokenizer, prompt, request["is_chat"])], device=layered.device)
        count = min(request["max_tokens"], context - ids.shape[1]) if context else request["max_tokens"]
        torch.manual_seed(number)
        try:
            output = model.generate(
                ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, logits_processor=[require_finite]
            )
        except NotFiniteError:
            output = ids
        # Leave out special tokens, as an engine does.
        return str(tokenizer.decode(output[0, ids.shape[1] :].tolist(), skip_special_tokens=True))

    return {"answers": layered.map(answer, range(len(request["prompts"])))}


if __name__ == "__main__":
    source_model.run(work)
