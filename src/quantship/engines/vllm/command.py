"""Adds the flags that quantship chooses to a profile, and builds the command that `plan` shows and a server runs."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace

from quantship.api.fit import SizedModel
from quantship.api.serve import ServeCommand, ServeQuestion
from quantship.core.errors import QuantshipError
from quantship.core.machine import Machine, target_of
from quantship.core.process import LOOPBACK
from quantship.core.units import GIB
from quantship.engines.vllm.memory import available_bytes, default_batch_tokens, default_share, plan_parallelism
from quantship.engines.vllm.parsers import FLAG_OF, Registered, find_parsers, list_parser_flags
from quantship.engines.vllm.retry import KILLED, Flags, choose_retry
from quantship.engines.vllm.sizing import (
    BATCH,
    CONTEXT,
    SHARE,
    Sizing,
    choose_sizes,
    has_known_gpu_memory,
    read_decimal,
    spell_out,
)
from quantship.formats.modelopt.estimate import detect_quantization, size_checkpoint
from quantship.formats.modelopt.export import Export, read_headers
from quantship.memory.layout import Workload, layout_of_size, usual_context
from quantship.memory.split import gpus_of
from quantship.recipe.model import ModelOptSettings, Recipe
from quantship.recipe.profile import Chosen, Profile, profiles_for
from quantship.recipe.serve import ServeSettings
from quantship.recipe.variants import BASELINE
from quantship.serving.server import Traits, read_flag_template, read_source_template
from quantship.source.checkpoint import Checkpoint
from quantship.source.source import Source
from quantship.source.tensors import read_entries

JOBS = "MAX_JOBS"
DEFAULT_ARGS = ServeSettings().vllm.args
_ROOM_FOR_WEIGHTS = 0.8
_JOB_BYTES = 5 * GIB  # one nvcc process, on FlashInfer's CUTLASS kernels
_PROCESS_BYTES = 8 * GIB  # vLLM's Python processes, quantship and the system


def open_weights(weights: Export | Checkpoint) -> Source:
    """Describe the folder that vLLM loads as a Source, so that its config and tensor headers can be read."""
    if isinstance(weights, Checkpoint):
        return weights.on_disk
    headers = read_headers(weights)
    shards = sorted({tensor.path.name for tensor in headers.tensors.values()})
    sizes = {name: file.size_bytes for name, file in weights.files.items()}
    return Source(weights.model, weights.folder, sizes, tuple(shards), headers.config)


def size_weights(source: Source) -> SizedModel | None:
    """Size a checkpoint as it is. Return None if its config does not describe the layers."""
    with suppress(QuantshipError):
        if entries := read_entries(source):
            variant = detect_quantization(source, entries) or BASELINE
            return size_checkpoint(variant, source, entries, ModelOptSettings())
    layout = layout_of_size(source, source.weight_bytes)
    return SizedModel(source.name, BASELINE, layout) if layout else None


@dataclass(frozen=True)
class Choice:
    """The flags that quantship adds to a recipe's profile."""

    question: ServeQuestion
    flags: Flags
    sizing: Sizing
    compile_jobs: int | None = None
    is_retry: bool = False

    @property
    def chosen(self) -> Chosen:
        profile, machine = self.question.profile, self.question.machine
        args = tuple(str(word) for pair in self.flags.items() for word in pair if word is not None)
        replaces = _find_defaults(self.question) if CONTEXT in self.flags else ()
        jobs = self.compile_jobs
        # There, the compilers take their memory from the GPU, so whoever serves the release needs the limit too.
        if machine.has_unified_memory and not jobs:
            jobs = count_compile_jobs(machine, spell_out(profile.with_chosen(Chosen(args=args))))
        env = {JOBS: str(jobs)} if jobs and JOBS not in profile.env else {}
        return Chosen(args=args, env=env, replaces=replaces, is_retry=self.is_retry)

    def after_failure(self, log: str) -> "Choice | None":
        """Return the choice for a second start, or None if no flag of ours is at fault."""
        if _has_config_file(self.question.profile):
            return None
        flags = choose_retry(self.question, _drop_defaults(self.question), self.flags, log)
        if flags is None:
            return None
        jobs = 1 if self.question.machine.gpus and KILLED.search(log) else None
        return Choice(self.question, flags, self.sizing, jobs, is_retry=True)

    def without_reasoning_parser(self) -> "Choice | None":
        """Return None if the choice has none."""
        flags = {flag: value for flag, value in self.flags.items() if flag != FLAG_OF["reasoning"]}
        return replace(self, flags=flags, is_retry=True) if flags != self.flags else None


def choose_flags(question: ServeQuestion, registered: Registered | None = None) -> Choice:
    profile, recipe = question.profile, question.recipe
    if _has_config_file(profile):
        return Choice(question, {}, Sizing())
    sizing, flags = choose_sizes(question, _drop_defaults(question)), {}
    template = read_flag_template(profile.value_of("--chat-template")) or question.traits.chat_template
    if recipe.vllm.parsers == "auto":
        model_type = question.model.layout.architecture if question.model else ""
        flags = list_parser_flags(find_parsers(template or "", model_type, registered), recipe.serve.vllm)
    return Choice(question, {**sizing.flags, **flags}, sizing)


def _has_config_file(profile: Profile) -> bool:
    """Flags on the command line would override those in the user's file."""
    return profile.value_of("--config") is not None


def _find_defaults(question: ServeQuestion) -> tuple[str, ...]:
    """Return the flags with which the profile starts if the user did not write them."""
    args, is_unset = question.profile.args, question.recipe.serve.vllm == ServeSettings().vllm
    return DEFAULT_ARGS if args == DEFAULT_ARGS or (is_unset and args[: len(DEFAULT_ARGS)] == DEFAULT_ARGS) else ()


def _drop_defaults(question: ServeQuestion) -> Profile:
    return question.profile.model_copy(update={"args": question.profile.args[len(_find_defaults(question)) :]})


def count_compile_jobs(machine: Machine, profile: Profile) -> int:
    """Bound the compilers that vLLM runs at once. By default ninja starts one for each thread, whatever the memory."""
    free_bytes = float(machine.memory_bytes)
    if machine.has_unified_memory:
        free_bytes *= 1 - (read_decimal(profile, SHARE) or 1)
    return max(1, min(machine.cores, int((free_bytes - _PROCESS_BYTES) // _JOB_BYTES)))


def build_command(question: ServeQuestion, profile: Profile) -> ServeCommand:
    """Build the command of a profile that already has the chosen flags."""
    args, env = list(profile.args), dict[str, str]()
    if not question.recipe.source.allow_code:
        env["HF_HUB_OFFLINE"] = "1"
    if question.machine.gpus:
        env[JOBS] = str(count_compile_jobs(question.machine, spell_out(profile)))
    if profile.speculative:
        args += profile.speculative.vllm_args(question.draft)
    if question.needs:
        args.append("--enable-prompt-tokens-details")
        # Without the fault handler, a crashed worker logs nothing, and looks as if it had been killed.
        env["PYTHONFAULTHANDLER"] = "1"
        # By default, vLLM's workers talk to each other on the machine's public address.
        env["VLLM_HOST_IP"] = LOOPBACK
    return ServeCommand(tuple(args), env | profile.env)


def plan_command(question: ServeQuestion) -> ServeCommand:
    choice = choose_flags(question)
    command, problem = build_command(question, question.profile.with_chosen(choice.chosen)), choice.sizing.problem
    if problem and choice.sizing.cannot_start:
        return ServeCommand(command.args, command.env, obstacle=problem)
    return ServeCommand(
        command.args, command.env, warnings=(f"{problem.cause} {problem.next_step}",) if problem else ()
    )


def source_fits(recipe: Recipe, source: Source, machine: Machine) -> bool:
    """Whether the source has room for the whole gate, with each profile that the baseline is served with."""
    model = size_weights(source)
    profiles = [each for each in profiles_for(recipe.serve.vllm, BASELINE, target_of(machine)) if not each.speculative]
    if not (model and has_known_gpu_memory(machine)):
        return all(_fits_roughly(source, model, spell_out(profile), machine) for profile in profiles)
    template = read_source_template(source)
    traits = Traits(source.context_tokens, bool(template), source.has_vision, template)
    questions = [ServeQuestion(model, traits, profile, recipe, machine, None) for profile in profiles]
    return not any(choose_sizes(question, _drop_defaults(question)).problem for question in questions)


def _fits_roughly(source: Source, model: SizedModel | None, profile: Profile, machine: Machine) -> bool:
    """Decide on a CPU, on a MIG slice, or for a model whose layers are unknown."""
    tensor, pipeline, _ = profile.parallel_sizes()
    memories = [gpu.memory_bytes for gpu in gpus_of(machine)][: tensor * pipeline] or [machine.memory_bytes]
    if not model:
        return source.weight_bytes <= _ROOM_FOR_WEIGHTS * sum(memories)
    context = profile.number_of(CONTEXT) or usual_context(source.context_tokens)
    load = Workload(context, batch_tokens=profile.number_of(BATCH) or default_batch_tokens([]))
    return plan_parallelism(model.layout, load, [available_bytes(sum(memories), default_share([]))], 1, 1).fits


def inherit_settings(env: Mapping[str, str], profile: Profile, inherited: Mapping[str, str]) -> dict[str, str]:
    """Let the user's own environment override quantship's values, but not the recipe's."""
    own = profile.as_written().env
    names = [name for name in (JOBS, "VLLM_HOST_IP") if name in env and name in inherited and name not in own]
    return {**env, **{name: inherited[name] for name in names}}
