"""Which engines a release uses on this machine."""

from collections.abc import Collection
from dataclasses import dataclass

from quantship.errors import InputError
from quantship.fit.checkpoint import layout_of_size
from quantship.fit.layout import Load, usual_context
from quantship.fit.vllm import batch_tokens, spread
from quantship.profile.profile import Profile, profiles_for
from quantship.recipe.model import Recipe
from quantship.source.source import Source
from quantship.target.catalog import target_of
from quantship.target.machine import Machine
from quantship.variant.names import BASELINE, CHECKPOINT_VARIANTS

_ROOM_FOR_WEIGHTS = 0.8  # of the GPUs' memory, where the config does not tell the activations and the KV cache


@dataclass(frozen=True)
class Engines:
    target: str
    llama_cpp: bool
    vllm: bool
    vllm_baseline: bool
    """Whether vLLM serves the source too."""


def choose_engines(recipe: Recipe, variants: Collection[str], source: Source, machine: Machine) -> Engines:
    target, settings = target_of(machine), recipe.vllm
    checkpoints = [name for name in variants if name in CHECKPOINT_VARIANTS]
    can_run = bool(machine.gpus) or settings.origin_for(target).is_own
    if settings.use == "always":
        vllm = bool(checkpoints) or BASELINE in variants
    else:
        vllm = settings.use == "auto" and can_run and bool(checkpoints)
    if vllm and not can_run:
        raise InputError(
            "The recipe says to use vLLM always, and its releases cannot serve without a GPU.",
            "Run on a machine with one, give a CPU build as vllm.command, or set vllm.use to auto.",
        )
    profile = next(profiles_for(recipe.serve.vllm, BASELINE, target))
    baseline = vllm and source_fits_vllm(recipe, source, profile, machine)
    has_ggufs = any(name != BASELINE and name not in checkpoints for name in variants)
    # Without a baseline in vLLM, fidelity comes from the repack.
    return Engines(target, has_ggufs or not checkpoints or not baseline, vllm, baseline)


def source_fits_vllm(recipe: Recipe, source: Source, profile: Profile, machine: Machine) -> bool:
    """vLLM takes one GPU, unless its flags say more."""
    if source.is_gguf:
        return False
    if recipe.vllm.baseline != "auto":
        return recipe.vllm.baseline == "always"
    tensor, pipeline, _ = profile.parallel_sizes()
    memories = [gpu.memory_bytes or machine.memory_bytes for gpu in machine.gpus] or [machine.memory_bytes]
    if len(memories) < tensor * pipeline:  # vLLM will refuse the flags, and say why better than we can
        tensor, pipeline = len(memories), 1
    weights = source.weight_bytes
    if not (layout := layout_of_size(source, weights)):
        return weights <= _ROOM_FOR_WEIGHTS * sum(memories[: tensor * pipeline])
    context = profile.number_of("--max-model-len") or usual_context(source.context_tokens)
    load = Load(context, batch_tokens=profile.number_of("--max-num-batched-tokens") or batch_tokens(memories))
    return spread(layout, load, memories, tensor, pipeline).fits
