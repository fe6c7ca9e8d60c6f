"""Builds llama-server's command from a model's sizes, for a plan and for a server that is about to start."""

import sys
from collections.abc import Sequence
from dataclasses import replace

from quantship.api.serve import ServeCommand, ServeQuestion
from quantship.core.errors import UnsupportedError
from quantship.core.units import format_memory
from quantship.engines.llama_cpp.flags import (
    context_flags,
    disables_gpus,
    plan_workload,
    read_setting,
    request_tokens,
    retrieval_flags,
    sets_placement,
)
from quantship.formats.gguf.estimate import predict_backend
from quantship.formats.gguf.toolchain_offload import LOG_BUFFERS
from quantship.memory.placer import Placer, list_offload_flags
from quantship.memory.split import MAX_GPUS, Placement
from quantship.serving.server import Needs

LEAST_SERVED_TOKENS = 4096
# A projector or draft model needs this multiple of its file size, with its caches and buffers.
_EXTRA_MODEL_FACTOR = 1.5
# Any other method goes to --spec-type as it is.
_SPECULATIVE_TYPES = {"ngram": "ngram-simple", "draft_model": "draft-simple"} | {
    method: f"draft-{method}" for method in ("mtp", "dflash", "dspark", "eagle3")
}


def count_other_bytes(question: ServeQuestion) -> int:
    projector_bytes = question.projector_bytes if _loads_projector(question) else 0
    return round(_EXTRA_MODEL_FACTOR * (projector_bytes + question.draft_bytes))


def make_placer(question: ServeQuestion) -> Placer | None:
    """Return None if the model's sizes are unknown, or the profile itself places it on the GPUs."""
    backend, profile = _predict_device(question), question.profile
    if not question.model or (backend != "cpu" and sets_placement(profile)):
        return None
    load = plan_workload(profile, question.needs or Needs(LEAST_SERVED_TOKENS))
    layers = question.recipe.llama_cpp.gpu_layers
    return Placer(question.machine, backend, layers, question.model.layout, load, count_other_bytes(question))


def _predict_device(question: ServeQuestion) -> str:
    return "cpu" if disables_gpus(question.profile) else predict_backend(question.recipe, question.machine)


def plan_command(question: ServeQuestion) -> ServeCommand:
    """Return the command on an idle machine, where a model that fits one GPU takes the first."""
    machine, profile, settings = question.machine, question.profile, question.recipe.llama_cpp
    backend, placer = _predict_device(question), make_placer(question)
    if backend != predict_backend(question.recipe, machine):
        settings = settings.model_copy(update={"gpu_layers": 0})
        question = replace(question, recipe=question.recipe.model_copy(update={"llama_cpp": settings}))
    units = (placer.list_gpus_that_fit()[:1] or range(len(placer.idle_bytes))) if placer else ()
    gpu_bytes = [placer.idle_bytes[unit] for unit in units] if placer else []
    command, placement = build_command(question, placer, gpu_bytes, settings.threads or machine.cores)
    env = placer.make_paging_env() if placer else {}
    if machine.gpus and (placer or backend == "cpu"):
        env["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, units))
    elif machine.platform == "darwin-arm64" and backend == "cpu":
        env["LLAMA_ARG_DEVICE"] = "none"
    command = replace(command, env={**env, **command.env})
    if not placer:
        is_unknown = backend != "cpu" and not sets_placement(profile)
        note = "The sizes of this model's layers are unknown, so llama-server's commands lack the GPU offload flags."
        return replace(command, warnings=(note,) * is_unknown)
    placement = placement or placer.place([])
    if len(units) > MAX_GPUS:
        cause = f"llama.cpp uses at most {MAX_GPUS} GPUs, and the machine has {len(units)}."
        return replace(command, obstacle=UnsupportedError(cause, "Select fewer with CUDA_VISIBLE_DEVICES."))
    return replace(
        command,
        exceeds_memory=placer.exceeds_memory(),
        obstacle=command.obstacle or _find_obstacle(question, placer, placement),
        warnings=_list_warnings(question, placer, placement),
    )


def build_command(
    question: ServeQuestion, placer: Placer | None, gpu_bytes: Sequence[int], threads: int
) -> tuple[ServeCommand, Placement | None]:
    """Place the model in `gpu_bytes`, the free memory of the GPUs that it may use. Without any, llama.cpp decides."""
    profile, needs, settings = question.profile, question.needs, question.recipe.llama_cpp
    context_tokens = request_tokens(profile, question.traits.context_tokens)
    context, placement, obstacle = context_flags(profile, needs) if needs else [], None, None
    if placer and gpu_bytes:
        if not needs and read_setting(profile, "CTX_SIZE") is None:
            placer = placer.with_the_largest_context(gpu_bytes, min(LEAST_SERVED_TOKENS, context_tokens or sys.maxsize))
            context = ["--ctx-size", placer.load.context_tokens * placer.load.slots]
            if _memory_grows_with_slots(placer):
                # llama-server's default of four slots would not fit.
                context += ["--parallel", placer.load.slots]
        placement = placer.place(gpu_bytes)
        if placer.overflows_unified_memory(gpu_bytes):
            obstacle = _explain_overflow(question, placer, gpu_bytes[0])
        if placement.fits and question.machine.gpus and not settings.threads:
            # The cores only sample, and servers on the other GPUs need theirs.
            threads = max(1, question.machine.cores // len(question.machine.gpus))
    model = question.traits.retrieval
    args = retrieval_flags(model, profile, context_tokens) if model else ["--jinja"]
    args += ["--threads", threads, *list_offload_flags(placement, settings.gpu_layers), *context]
    if _loads_projector(question):
        args += ["--mmproj", question.projector]
    env = {}
    if needs:
        args.append("--check-tensors")
        # Turn off the prompt cache in RAM. A fork would reject an unknown flag, but ignores an unknown variable.
        env["LLAMA_ARG_CACHE_RAM"] = "0"
        if predict_backend(question.recipe, question.machine) == "cuda":
            env |= LOG_BUFFERS
    args += [*_list_speculative_flags(question), *profile.args]
    return ServeCommand(tuple(map(str, args)), env | profile.env, obstacle), placement


def _loads_projector(question: ServeQuestion) -> bool:
    """With a projector, the server does not accept token ids as a prompt, so it is loaded only for images."""
    return bool(question.projector) and (question.needs is None or question.needs.pictures)


def _memory_grows_with_slots(placer: Placer) -> bool:
    """Whether the model has recurrent or sliding-window layers, which need memory for each slot in any case."""
    layers = placer.layout.layers
    return any(layer.recurrence or (layer.attention and layer.attention.window_tokens) for layer in layers)


def _list_speculative_flags(question: ServeQuestion) -> list[object]:
    if not (speculative := question.profile.speculative):
        return []
    kind = _SPECULATIVE_TYPES.get(speculative.method, speculative.method)
    flags: list[object] = ["--spec-type", kind, "--spec-draft-n-max", speculative.tokens]
    if speculative.method == "ngram":
        # llama-server drafts nothing if the draft is shorter than the n-gram that it looks up.
        size = speculative.tokens
        flags += ["--spec-ngram-simple-size-n", min(size, 3), "--spec-ngram-simple-size-m", size]
    if question.draft:
        flags += ["--model-draft", question.draft]
    return flags


def _name_file(question: ServeQuestion) -> str:
    assert question.model
    return f"The {question.model.variant} file"


def _explain_overflow(question: ServeQuestion, placer: Placer, free_bytes: int) -> UnsupportedError:
    needed = format_memory(placer.place([]).host_bytes + placer.other_bytes)
    next_step = "Choose a smaller variant, or a machine with more memory."
    if not placer.overflows_unified_memory(placer.idle_bytes):
        next_step = "Stop the other programs that use much memory, and run again."
    return UnsupportedError(
        f"{_name_file(question)} needs {needed} in llama-server, and {format_memory(free_bytes)} of the machine's "
        "unified memory is free for it. Layers on the CPU would take the same memory.",
        next_step,
    )


def _find_obstacle(question: ServeQuestion, placer: Placer, placement: Placement) -> UnsupportedError | None:
    if not placement.has_room:
        return UnsupportedError(
            f"{_name_file(question)} does not fit the GPUs with {placement.gpu_layers} layers offloaded.",
            "Lower llama_cpp.gpu_layers in the recipe, or leave it out to offload as many as fit.",
        )
    if placer.backend == "cuda" and placer.gpu_layers is None:
        if not placement.gpu_layers:
            return UnsupportedError(
                f"{_name_file(question)} has no layer that fits the GPU memory.",
                "To serve it on the CPU, set llama_cpp.gpu_layers to 0 in the recipe.",
            )
        if placement.host_bytes > placer.machine.memory_bytes:
            return UnsupportedError(
                f"{_name_file(question)} needs {format_memory(placement.host_bytes)} of main memory in llama-server "
                f"beside the GPUs, and the machine has {format_memory(placer.machine.memory_bytes)}.",
                "Choose a smaller variant, or a machine with more memory. To read it from disk for every token, "
                "which can take days, set llama_cpp.gpu_layers to 0 in the recipe.",
            )
    # The weights are mapped from the file, and are the only part that can be paged out.
    if (resident := placement.host_bytes - placement.host.weights_bytes) > placer.machine.memory_bytes:
        return UnsupportedError(
            f"{_name_file(question)} needs {format_memory(resident)} of main memory for llama-server's KV cache and "
            f"buffers, and the machine has {format_memory(placer.machine.memory_bytes)}.",
            "Lower --ctx-size or --parallel in the recipe's serve.llama_cpp, or use a machine with more memory.",
        )
    return None


def _list_warnings(question: ServeQuestion, placer: Placer, placement: Placement) -> tuple[str, ...]:
    if placer.exceeds_memory():
        memories = "GPU and main memory" if placement.devices else "main memory"
        return (
            f"{_name_file(question)} exceeds the machine's {memories}, so llama.cpp will read it from disk for "
            "every token. That can take days: use a larger machine.",
        )
    if placement.devices and not placement.fits and placer.gpu_layers is None:
        return (
            f"{_name_file(question)} exceeds the GPU memory, so llama.cpp keeps {1 - placement.offloaded_share:.0%} "
            "of its layers on the CPU, which is much slower.",
        )
    return ()
