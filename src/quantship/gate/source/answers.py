"""What the source itself answers in transformers, which tells its faults from those of a file or an engine."""

from collections.abc import Sequence

from quantship import progress
from quantship.corpus.text import Toolchain
from quantship.files import sha256_json
from quantship.gate.source.transformers_run import CannotRunError, run_in_transformers
from quantship.source.checkpoint import Checkpoint
from quantship.store.step import Step
from quantship.store.store import Store

_SAMPLING = {"temperature": 0.7, "top_k": 40}


def source_answers(
    store: Store,
    toolchain: Toolchain,
    checkpoint: Checkpoint,
    prompts: Sequence[str],
    is_chat: bool,
    max_tokens: int,
    allow_code: bool,
) -> list[str] | None:
    """None where transformers cannot run it. An answer is empty where the source's logits are not finite."""
    if not prompts:
        return []
    request = {"prompts": list(prompts), "is_chat": is_chat, "max_tokens": max_tokens, "sampling": _SAMPLING}
    step = Step("source-answers", checkpoint.name, "", {"prompts": sha256_json(request), "method": 1})
    try:
        _, result = run_in_transformers(store, toolchain, checkpoint, allow_code, step, "source_answers.py", request)
    except CannotRunError as error:
        progress.note(f"The source was not asked for its own answers. {error}")
        return None
    return list(result["answers"])
