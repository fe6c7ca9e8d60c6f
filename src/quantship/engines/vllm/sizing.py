"""Chooses the GPUs, the context length and the number of sequences with which vLLM serves a model.

The choice depends on the GPUs' total memory and not on what is free, so that `plan` and a release agree. A flag that
the recipe sets is never changed: the others are chosen around it.
"""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from quantship.api.fit import SizedModel
from quantship.api.serve import ServeQuestion
from quantship.core.errors import InputError
from quantship.core.machine import Machine, Target, known_targets, target_of
from quantship.core.units import GIB, format_memory
from quantship.engines.vllm.memory import (
    available_bytes,
    default_batch_tokens,
    default_share,
    list_tensor_sizes,
    plan_parallelism,
)
from quantship.memory.layout import Workload
from quantship.memory.split import Device, gpus_of
from quantship.memory.usage import DeviceUsage
from quantship.recipe.profile import Profile, profiles_for
from quantship.serving.server import Needs

TENSOR, PIPELINE, DATA = "--tensor-parallel-size", "--pipeline-parallel-size", "--data-parallel-size"
CONTEXT, SEQUENCES, BATCH = "--max-model-len", "--max-num-seqs", "--max-num-batched-tokens"
SHARE = "--gpu-memory-utilization"
GATE_SEQUENCES = 4
LEAST_CONTEXT = 2048
_SHORT_NAMES = {"-tp": TENSOR, "-pp": PIPELINE, "-dp": DATA}
_MOST_SEQUENCES = 256
_GATE_TOKENS, _SOAK_TOKENS = 8192, 20480  # the longest built-in probe, without the reasoning
_SPARE_TOKENS = 8
# Allowances on each GPU for what the layers' sizes do not show.
_GRAPH_BYTES = _NCCL_BYTES = GIB
_ENCODER_BYTES = 2 * GIB  # vLLM starts by encoding the largest image or video that the model takes
_DRAFT_SHARE = 0.05  # of the weights, for MTP layers or a small draft model
# Prompt logprobs take 1024 positions at a time, as 16-bit logits, float32 log-probabilities and top-k's workspace.
_LOGPROB_BYTES_PER_ENTRY = 1024 * 8
_LARGEST_SHARE = 0.95
_CONTEXT_SHARE = 0.8  # of the estimated cache, for a context beyond what the gate needs

Split = tuple[int, int]
"""The tensor- and pipeline-parallel sizes."""


def spell_out(profile: Profile) -> Profile:
    """Give the sizing flags their full names, since vLLM also takes short names and abbreviations."""

    def expand(word: str) -> str:
        flag, equals, value = word.partition("=")
        flag = _SHORT_NAMES.get(flag, flag).replace("_", "-")
        names = [name for name in (TENSOR, PIPELINE, DATA, CONTEXT, SEQUENCES, BATCH, SHARE) if name.startswith(flag)]
        return names[0] + equals + value if flag.startswith("--") and len(names) == 1 else word

    return profile.model_copy(update={"args": tuple(map(expand, profile.args))})


def read_decimal(profile: Profile, flag: str) -> float | None:
    text = profile.value_of(flag) or ""
    return float(text) if re.fullmatch(r"\d*\.?\d+", text) else None


def is_text_only(profile: Profile) -> bool:
    limits = profile.value_of("--limit-mm-per-prompt") or ""
    no_images = profile.value_of("--limit-mm-per-prompt.image") == "0" or re.search(r'"image": *0\b', limits)
    return bool(no_images) or profile.value_of("--language-model-only") is not None


def has_known_gpu_memory(machine: Machine) -> bool:
    """False without a GPU, and for a MIG slice."""
    return bool(machine.gpus) and (machine.has_unified_memory or all(gpu.memory_bytes for gpu in machine.gpus))


def count_gate_tokens(question: ServeQuestion) -> int:
    """Return a context length that holds every built-in probe of the gate."""
    gate, traits = question.recipe.gate, question.traits
    tokens = _SOAK_TOKENS if gate.reaches("soak") else _GATE_TOKENS
    if re.search("think|reasoning", traits.chat_template or "", re.IGNORECASE):
        tokens += gate.reasoning_tokens
    return min(tokens, traits.context_tokens or tokens)


@dataclass(frozen=True)
class Sizing:
    flags: Mapping[str, object] = field(default_factory=dict)
    """The value of each flag that the profile leaves open."""
    problem: InputError | None = None
    """Set if the estimate leaves too little room for the gate."""
    cannot_start: bool = False
    """Whether the problem is certain, however far off the estimate is."""


@dataclass(frozen=True)
class Budget:
    """The memory of one model on one machine, under the flags of `profile`."""

    question: ServeQuestion
    model: SizedModel
    profile: Profile
    share: float
    draft_tokens: int = 0

    @classmethod
    def of(cls, question: ServeQuestion, profile: Profile) -> "Budget | None":
        if not (question.model and has_known_gpu_memory(question.machine)):
            return None
        model, gpus, profile = question.model, gpus_of(question.machine), spell_out(profile)
        share = read_decimal(profile, SHARE) or min(default_share(gpus), _find_largest_share(model, gpus))
        return cls(question, model, profile, share, profile.speculative.tokens if profile.speculative else 0)

    @cached_property
    def gpus(self) -> list[Device]:
        """The GPUs of one data-parallel replica."""
        gpus = gpus_of(self.question.machine)
        return gpus[: len(gpus) // (self.profile.number_of(DATA) or 1)]

    @property
    def stream_tokens(self) -> int:
        benchmark = self.question.recipe.benchmark
        return benchmark.prompt_tokens + benchmark.output_tokens + _SPARE_TOKENS

    def list_splits(self) -> list[Split]:
        """List the splits that the profile allows: the fewest GPUs first, and pipelines last."""
        count, tensor, pipeline = len(self.gpus), self.profile.number_of(TENSOR), self.profile.number_of(PIPELINE)
        # A power of two also divides the heads of a vision tower or a draft model, which the layout does not list.
        tensors = (
            [tensor] if tensor else [size for size in list_tensor_sizes(self.model, count) if size.bit_count() == 1]
        )
        pipelines = [pipeline] if pipeline else range(1, min(count, len(self.model.layout.layers)) + 1)
        if tensor and not pipeline:
            pipelines = [1]  # the recipe has chosen the number of GPUs
        splits = [(size, stages) for size in tensors for stages in pipelines if size * stages <= count]
        return sorted(splits, key=lambda split: (split[1] > 1, math.prod(split), split[1]))

    def holds(self, split: Split, needs: Needs) -> bool:
        """Whether the cache has room for `needs.slots` requests at once."""
        layers = self.model.layout.layers
        recurrent = sum(bool(layer.recurrence) for layer in layers)
        # Attention's pages are enlarged to the size of a layer's state, and each draft token takes a further state.
        states = 1 + sum(bool(layer.attention) for layer in layers) / max(recurrent, 1) + self.draft_tokens
        return all(
            usage.kv_cache_bytes + states * usage.state_bytes <= cache_bytes
            for usage, cache_bytes in self._list_usage(split, needs)
        )

    def starts(self, split: Split, context_tokens: int) -> bool:
        """Whether vLLM's own checks pass: room for one whole request, and a block of state for each sequence."""
        sequences, layers = self.profile.number_of(SEQUENCES), self.model.layout.layers
        if sequences and self.profile.value_of("--enforce-eager") is None:
            # A block spans as many layers as the rarer kind has.
            recurrent = sum(bool(layer.recurrence) for layer in layers)
            share = min(sum(bool(layer.attention) for layer in layers) / max(recurrent, 1), 1) or 1
            usages = self._list_usage(split, Needs(1, slots=sequences))
            if any(share * usage.state_bytes > cache_bytes for usage, cache_bytes in usages):
                return False
        return self.holds(split, Needs(context_tokens))

    def count_sequences(self, split: Split, wanted: int) -> int:
        """Return the most of the benchmark's requests that the cache holds at once, as a power of two or `wanted`."""
        most = min(max(_MOST_SEQUENCES, wanted), self.profile.number_of(BATCH) or math.inf)
        counts = sorted({wanted, *(2**power for power in range(11))}, reverse=True)
        fitting = (n for n in counts if n <= most and self.holds(split, Needs(self.stream_tokens, slots=n)))
        return next(fitting, 1)

    def choose_context(self, split: Split, least: int) -> int:
        limit = self.model.layout.served_tokens or least
        lengths = sorted({limit, *(2**power for power in range(11, 25) if 2**power < limit)}, reverse=True)
        fitting = (n for n in lengths if n > least and self.holds(split, Needs(round(n / _CONTEXT_SHARE))))
        return next(fitting, least)

    def holds_weights(self, split: Split) -> bool:
        usages = self._list_usage(split, Needs(1))
        return all(
            usage.weights_bytes <= self.share * gpu.memory_bytes + self._offloaded_bytes
            for (usage, _), gpu in zip(usages, self.gpus, strict=False)
        )

    @property
    def _offloaded_bytes(self) -> int:
        if self.question.machine.has_unified_memory:
            return 0
        return round((read_decimal(self.profile, "--cpu-offload-gb") or 0) * GIB)

    def _list_usage(self, split: Split, needs: Needs) -> list[tuple[DeviceUsage, int]]:
        """Return each GPU's memory use, and the bytes left on it for the KV cache and the Mamba state."""
        profile, count = self.profile, math.prod(split)
        is_wide = profile.value_of("--dtype") in ("float32", "float")
        dtype = profile.value_of("--kv-cache-dtype") or "auto"
        cache = "F32" if is_wide else "F16"
        if "fp8" in dtype or (dtype == "auto" and self.model.has_fp8_cache):
            cache = "F8_E4M3"
        batch_tokens = profile.number_of(BATCH) or default_batch_tokens(self.gpus)
        load = Workload(needs.context_tokens, needs.slots, batch_tokens, cache, cache)
        allowance = _GRAPH_BYTES + _NCCL_BYTES * (count > 1) - self._offloaded_bytes
        if self.question.traits.can_see and not is_text_only(profile):
            allowance += _ENCODER_BYTES
        if self.draft_tokens:
            allowance += round(
                max(_DRAFT_SHARE * self.model.layout.weights_bytes, self.question.draft_bytes) / split[0]
            )
        rooms = [available_bytes(gpu.memory_bytes, self.share) - allowance for gpu in self.gpus[:count]]
        usages = plan_parallelism(self.model.layout, load, rooms, *split).devices
        if profile.value_of("--mamba-ssm-cache-dtype") in ("float16", "bfloat16"):
            usages = tuple(replace(usage, state_bytes=usage.state_bytes // 2) for usage in usages)
        return [
            (usage, room - (2 if is_wide else 1) * (usage.weights_bytes + usage.compute_bytes))
            for usage, room in zip(usages, rooms, strict=True)
        ]


def _find_largest_share(model: SizedModel, gpus: Sequence[Device]) -> float:
    """Return the share that leaves room for prompt logprobs. Some vLLM versions do not reserve it themselves."""
    if gpus[0].is_unified:
        return default_share(gpus)
    logprobs = _LOGPROB_BYTES_PER_ENTRY * model.layout.vocabulary / min(gpu.memory_bytes for gpu in gpus)
    return min(_LARGEST_SHARE, max(math.floor(100 * (1 - logprobs)) / 100, 0.5))


def has_room(question: ServeQuestion, served: Profile, needs: Needs) -> bool:
    """Whether a server with these flags runs the requests at once. Otherwise vLLM queues some of them."""
    if not (budget := Budget.of(question, served)):
        return True
    tensor, pipeline, replicas = budget.profile.parallel_sizes()
    if tensor * pipeline > len(budget.gpus):
        return True  # the start reports it
    slots = math.ceil(needs.slots / replicas)
    if slots > (budget.profile.number_of(SEQUENCES) or slots):
        return False
    return slots == 1 or budget.holds((tensor, pipeline), replace(needs, slots=slots))


def choose_sizes(question: ServeQuestion, profile: Profile) -> Sizing:
    """Choose the flags that `profile` leaves open."""
    if not (budget := Budget.of(question, profile)):
        is_open = question.machine.has_unified_memory and spell_out(profile).value_of(SHARE) is None
        return Sizing({SHARE: default_share(gpus_of(question.machine))} if is_open else {})
    if not (splits := budget.list_splits()) or not _has_valid_tensor_size(budget):
        return Sizing(problem=_explain_bad_split(budget), cannot_start=True)
    # A speculative profile is compared with a plain one, so both get the same sizes where that is possible.
    siblings = profiles_for(question.recipe.serve.vllm, budget.model.variant, target_of(question.machine))
    draft_tokens = max([budget.draft_tokens, *(each.speculative.tokens for each in siblings if each.speculative)])
    for each in (replace(budget, draft_tokens=draft_tokens), budget):
        if flags := _choose_with_room(each, splits):
            return Sizing(flags)
    return _choose_smallest(budget, splits)


def _has_valid_tensor_size(budget: Budget) -> bool:
    """Check only the attention heads, which vLLM always splits. Other flags can make it split the rest differently."""
    size = budget.profile.number_of(TENSOR) or 1
    return not any(layer.attention.heads % size for layer in budget.model.layout.layers if layer.attention)


def _choose_with_room(budget: Budget, splits: Sequence[Split]) -> dict[str, object] | None:
    """Take the fewest GPUs that hold the gate and the whole benchmark, or else the roomiest that hold the gate."""
    question, own_context = budget.question, budget.profile.number_of(CONTEXT)
    benchmark, target = question.recipe.benchmark, known_targets().get(target_of(question.machine), Target())
    streams = max([GATE_SEQUENCES, *(target.streams if benchmark.streams is None else benchmark.streams)])
    streams = min(streams, budget.profile.number_of(SEQUENCES) or streams)
    prompts = target.prompt_lengths if benchmark.prompt_lengths is None else benchmark.prompt_lengths
    longest = max([benchmark.prompt_tokens, *prompts]) + benchmark.output_tokens + _SPARE_TOKENS
    limit, least = budget.model.layout.served_tokens or math.inf, count_gate_tokens(question)
    least, wanted = (own_context or int(min(tokens, limit)) for tokens in (least, max(least, longest)))
    for split in splits:
        if budget.starts(split, wanted) and budget.holds(split, Needs(budget.stream_tokens, slots=streams)):
            return _list_flags(budget, split, budget.choose_context(split, wanted), streams)
    if not (fitting := [split for split in splits if budget.starts(split, least)]):
        return None
    split = max(fitting, key=lambda split: (split[1] == 1, budget.count_sequences(split, streams)))
    context = budget.choose_context(split, wanted if budget.starts(split, wanted) else least)
    return _list_flags(budget, split, context, streams)


def _choose_smallest(budget: Budget, splits: Sequence[Split]) -> Sizing:
    """Give a model that is short of room its best chance to start: every GPU, the most memory and small batches."""
    profile, model, least = budget.profile, budget.model, count_gate_tokens(budget.question)
    batch = {}
    if profile.value_of(BATCH) is None and default_batch_tokens(budget.gpus) > LEAST_CONTEXT:
        batch = {BATCH: max(LEAST_CONTEXT, profile.number_of(SEQUENCES) or 0)}
    if budget.question.traits.can_see:
        batch = {}  # some vision models need a whole image in one batch
    share = read_decimal(profile, SHARE) or _find_largest_share(model, budget.gpus)
    smaller = profile.model_copy(update={"args": (*profile.args, *(str(w) for pair in batch.items() for w in pair))})
    budget = replace(budget, share=share, profile=smaller)
    split = max(splits, key=lambda split: (math.prod(split), split[0]))
    lengths = [min(tokens, model.layout.served_tokens or tokens) for tokens in (least, 4096, LEAST_CONTEXT)]
    context = next((tokens for tokens in lengths if budget.starts(split, tokens)), lengths[-1])
    flags = _list_flags(budget, split, context, GATE_SEQUENCES) | batch
    where = f"{format_memory(sum(share * gpu.memory_bytes for gpu in budget.gpus[: math.prod(split)]))} of GPU memory"
    sizes = f"The weights of {model.variant} take {format_memory(model.layout.weights_bytes)}, and vLLM may use {where}"
    own = [f"{flag} {value}" for flag in (TENSOR, PIPELINE, DATA, CONTEXT, SEQUENCES, BATCH, SHARE)
           if (value := profile.value_of(flag)) and value != "auto"]  # fmt: skip
    next_step = "Use a machine with more GPU memory."
    if own:
        sizes += f" with the recipe's {', '.join(own)}"
        next_step = "Remove those flags from serve.vllm to have them chosen, or use a machine with more GPU memory."
    if not budget.holds_weights(split):
        return Sizing(flags, InputError(f"{sizes}.", next_step), cannot_start=True)
    if not budget.starts(split, profile.number_of(CONTEXT) or context):
        outcome = "By the estimate, that leaves too little for the cache, so vLLM is unlikely to start."
    else:
        tokens = profile.number_of(CONTEXT) or context
        outcome = f"That is a tight fit, with room for a context of {tokens:,} tokens."
    return Sizing(flags, InputError(f"{sizes}. {outcome}", next_step))


def _list_flags(budget: Budget, split: Split, context_tokens: int, streams: int) -> dict[str, object]:
    flags: dict[str, object] = {TENSOR: split[0], **({PIPELINE: split[1]} if split[1] > 1 else {})}
    flags |= {CONTEXT: context_tokens, SEQUENCES: budget.count_sequences(split, streams), SHARE: budget.share}
    return {flag: value for flag, value in flags.items() if budget.profile.value_of(flag) is None}


def _explain_bad_split(budget: Budget) -> InputError:
    count, gpus = math.prod(budget.profile.parallel_sizes()), len(budget.question.machine.gpus)
    next_step = (
        "Remove the parallel sizes from serve.vllm to have them chosen, or set them for each target in overrides."
    )
    if count > gpus:
        return InputError(f"The recipe's flags for vLLM need {count} GPUs, and the machine has {gpus}.", next_step)
    size = budget.profile.number_of(TENSOR)
    return InputError(f"The recipe's {TENSOR} {size} does not divide the model's attention heads.", next_step)
