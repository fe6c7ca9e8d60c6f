"""Reads the log of a failed start, and works out flags for one more attempt. The recipe's own flags are kept."""

import math
import re
from collections.abc import Mapping

from quantship.api.serve import ServeQuestion
from quantship.engines.vllm.log import BAD_PARSER, COMPILER_KILLED
from quantship.engines.vllm.parsers import FLAG_OF, PARSER_FLAGS
from quantship.engines.vllm.sizing import (
    BATCH,
    CONTEXT,
    GATE_SEQUENCES,
    LEAST_CONTEXT,
    PIPELINE,
    SEQUENCES,
    SHARE,
    TENSOR,
    Budget,
    choose_sizes,
    count_gate_tokens,
    read_decimal,
    spell_out,
)
from quantship.recipe.profile import Profile

Flags = Mapping[str, object]
_DERIVED_LENGTH = re.compile(r"is greater than the derived max_model_len \(\w+=(\d+)")
# A healthy start logs the same words, up to "startup".
_FREE_MEMORY = re.compile(r"Free memory on device [^(]*\(([\d.]+)/([\d.]+) GiB\) on startup is less than")
_LONGEST = re.compile(r"the estimated maximum model length is (\d+)")
_MAMBA_BLOCKS = re.compile(r"exceeds available Mamba cache blocks \((\d+)\)")
_NO_CACHE = re.compile(r"larger than the available KV cache|No available memory for the cache blocks|Cannot auto-fit")
_OUT_OF_MEMORY = re.compile(r"(?i)out of memory|OutOfMemoryError|not enough GPU memory|can't allocate memory")
# The kernel's OOM killer took vLLM, a worker or a compiler.
KILLED = re.compile(r"\(SIGKILL\)|exit ?code:? -9\b|" + COMPILER_KILLED)
_MARGIN = 0.9  # vLLM's figures vary a little between starts, and shrink again after it has captured CUDA graphs
_FEW_SEQUENCES = 16
_UNIFIED_STEP = 0.1


def choose_retry(question: ServeQuestion, profile: Profile, flags: Flags, log: str) -> Flags | None:
    """Return what to add to `profile` in place of `flags`, or None if other flags would not help."""
    profile = spell_out(profile)
    if re.search(BAD_PARSER, log):
        faulty = (FLAG_OF["reasoning"],) if "reasoning parser could not locate" in log else PARSER_FLAGS
        again = {flag: value for flag, value in flags.items() if flag not in faulty}
    else:
        again = {**flags, **_choose_changes(question, profile, flags, log)}
    return again if again != flags else None


def _choose_changes(question: ServeQuestion, profile: Profile, flags: Flags, log: str) -> Flags:
    def keep_open(changes: Flags) -> Flags:
        return {flag: value for flag, value in changes.items() if profile.value_of(flag) is None}

    # For the recipe's own length, this may be only the warning that VLLM_ALLOW_LONG_MAX_MODEL_LEN leaves.
    if (match := _DERIVED_LENGTH.search(log)) and CONTEXT in flags:
        return {CONTEXT: int(match[1])}
    if matches := _FREE_MEMORY.findall(log):
        share = math.floor(100 * min(float(free) / float(total) for free, total in matches)) / 100 - 0.02
        if share <= 0 or profile.value_of(SHARE):
            return {}
        lower = profile.model_copy(update={"args": (*profile.args, SHARE, f"{share:.2f}")})
        sizing = choose_sizes(question, lower)
        no_pipeline = {PIPELINE: 1} if PIPELINE in flags else {}
        return {} if sizing.cannot_start else {**no_pipeline, **sizing.flags, SHARE: round(share, 2)}
    if (blocks := _MAMBA_BLOCKS.findall(log)) and profile.value_of(SEQUENCES) is None:
        return {SEQUENCES: _round_down(_MARGIN * min(map(int, blocks)))}
    more_gpus = _add_gpus(question, profile, flags)
    if (lengths := _LONGEST.findall(log)) and profile.value_of(CONTEXT) is None:
        tokens = int(_MARGIN * min(map(int, lengths))) // 256 * 256
        if tokens >= (count_gate_tokens(question) if more_gpus else 256):
            return {CONTEXT: tokens}
    is_killed = bool(KILLED.search(log))
    if not (blocks or is_killed or _NO_CACHE.search(log) or _OUT_OF_MEMORY.search(log)):
        return {}
    changes: dict[str, object] = {} if is_killed else dict(more_gpus)
    # With twice the GPUs there is room for the benchmark's streams too.
    most = 4 * _FEW_SEQUENCES if changes else _FEW_SEQUENCES
    before = _read_int(flags, SEQUENCES, 2 * most)
    changes[SEQUENCES] = min(most, before, max(before // 2, GATE_SEQUENCES))
    if CONTEXT in flags:
        changes[CONTEXT] = min(_read_int(flags, CONTEXT, 0), count_gate_tokens(question))
    if not question.traits.can_see:  # some vision models need a whole image in one batch
        changes[BATCH] = max(LEAST_CONTEXT, profile.number_of(SEQUENCES) or 0)
    if question.machine.has_unified_memory and SHARE in flags and not (blocks or _NO_CACHE.search(log)):
        changes |= _lower_share(question, profile, float(str(flags[SHARE])))
    return keep_open(changes)


def _add_gpus(question: ServeQuestion, profile: Profile, flags: Flags) -> Flags:
    """Return the next split that has more GPUs, if there is one."""
    if not (budget := Budget.of(question, profile)):
        return {}
    used = math.prod(_read_int(flags, flag, profile.number_of(flag) or 1) for flag in (TENSOR, PIPELINE))
    larger = next((split for split in budget.list_splits() if math.prod(split) > used), None)
    if not larger:
        return {}
    return {TENSOR: larger[0], **({PIPELINE: larger[1]} if larger[1] > 1 or PIPELINE in flags else {})}


def _lower_share(question: ServeQuestion, profile: Profile, share: float) -> Flags:
    """Leave more of a unified memory to the host, if the model still fits."""
    lower = profile.model_copy(update={"args": (*profile.args, SHARE, f"{share - _UNIFIED_STEP:.2f}")})
    return {} if choose_sizes(question, lower).problem else {SHARE: read_decimal(lower, SHARE)}


def _read_int(flags: Flags, flag: str, default: int) -> int:
    return int(str(flags.get(flag, default)))


def _round_down(count: float) -> int:
    return 1 << max(int(count).bit_length() - 1, 0)
