"""Sorts the probes into exercises, each of which is sampled and judged by itself."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from quantship.engine.server import Server, Traits
from quantship.files import sha256_json
from quantship.gate.behaviour.answers import answer_jobs
from quantship.gate.behaviour.probes import Probe, chosen_probes
from quantship.gate.behaviour.sessions import ONE_MODE, session_jobs
from quantship.gate.behaviour.talk import SLOTS, Talk, Transcript, collect, may_take_tools, needs_of, tokens_needed
from quantship.gate.report import Notes, NotRun, not_run
from quantship.recipe.gate import GateSettings
from quantship.store.store import Store

_PARALLEL_SESSIONS = 3
_LONG_ANSWER_TOKENS = 1000
_THINKING_SWITCH = re.compile(r"enable_thinking|(?:if|not|and|or|\() *thinking\b")
_FOR_JUDGING = {"expect", "brief", "depth"}
# By depth: how often each probe is asked, and how often at most where the verdict stays unclear.
_ROUNDS = {
    "answers": {"quick": (1, 1), "standard": (2, 6), "soak": (6, 16)},
    "known_answers": {"quick": (1, 1), "standard": (1, 3), "soak": (2, 8)},
    "long_prompts": {"quick": (1, 1), "standard": (1, 2), "soak": (1, 3)},
    "long_answers": {"quick": (1, 1), "standard": (1, 4), "soak": (2, 8)},
    "sessions": {"quick": (1, 1), "standard": (1, 7), "soak": (2, 10)},
}
_NOUNS = {
    "answers": "answers",
    "known_answers": "answers to plain questions",
    "long_prompts": "answers to long prompts",
    "long_answers": "long answers",
    "sessions": "sessions",
}
_MODES = {
    "disabled": " with thinking off",
    "requested": " with thinking on by request",
    "forced": " with thinking set by the server",
}


@dataclass(frozen=True)
class Exercise:
    check: str
    probes: tuple[Probe, ...] = field(compare=False)
    rounds: int
    most_rounds: int
    thinking: str = ONE_MODE

    @property
    def name(self) -> str:
        return self.check if self.thinking == ONE_MODE else f"{self.check}, thinking {self.thinking}"

    @property
    def noun(self) -> str:
        return _NOUNS[self.check] + _MODES.get(self.thinking, "")


def plan_exercises(server: Server, settings: GateSettings) -> tuple[list[Exercise], Notes]:
    """The cheapest first."""
    traits, context_tokens = server.traits(), needs_of(server, settings).context_tokens
    probes = [
        probe
        for probe in chosen_probes(settings)
        if ((probe.ask or probe.turns) if traits.is_chat else probe.lead) and (traits.can_see or not probe.image)
    ]
    too_long = [probe for probe in probes if probe.filler_tokens and tokens_needed(probe, settings) > context_tokens]
    exercises: list[Exercise] = []
    notes: Notes = []
    for check, rounds in _ROUNDS.items():
        chosen = tuple(probe for probe in probes if _check_of(probe) == check and probe not in too_long)
        modes = _thinking_modes(traits, settings) if check == "sessions" else (ONE_MODE,)
        exercises += [Exercise(check, chosen, *rounds[settings.depth], mode) for mode in modes if chosen]
        if not chosen:
            notes += not_run((check, "tools", "thinking") if check == "sessions" else (check,), _why(traits, settings))
        elif check == "sessions" and modes == (ONE_MODE,):
            notes.append(NotRun(check="thinking", reason="The chat template has no switch for thinking."))
    if too_long:
        shortest = min(probe.filler_tokens for probe in too_long)
        reason = f"Those of {shortest:,} tokens and more do not fit the context of {context_tokens:,}."
        notes.append(NotRun(check="longest prompts", reason=reason))
    return exercises, notes


def perform(
    store: Store, server: Server, settings: GateSettings, exercise: Exercise, samples: Sequence[int]
) -> Iterator[Transcript]:
    """Each round is a step of its own, so that a deeper run reuses those of a shallower one."""
    traits = server.traits()
    for sample in samples:
        jobs: Sequence[Callable[[Talk], Transcript | None]]
        if exercise.check == "sessions":
            jobs = session_jobs(exercise.probes, sample, exercise.thinking, may_take_tools(traits))
            workers = _PARALLEL_SESSIONS
        else:
            jobs = answer_jobs(exercise.probes, sample, traits.is_chat)
            # Alone, each finds the start that it shares with the one before in the prompt cache.
            workers = 1 if exercise.check == "long_prompts" else SLOTS
        inputs = {
            "probes": sha256_json([probe.model_dump(exclude=_FOR_JUDGING) for probe in exercise.probes]),
            "sample": [sample, settings.seed],
            "thinking": exercise.thinking,
            "answer tokens": [settings.answer_tokens, settings.reasoning_tokens],
            "long sessions": exercise.check == "sessions" and settings.reaches("soak"),
            "method": 2,
        }
        detail = ("" if exercise.thinking == ONE_MODE else exercise.thinking, f"round {sample + 1}" if sample else "")
        step = server.step(exercise.check.replace("_", "-"), inputs, needs_of(server, settings, pictures=True))
        yield from collect(store, server, settings, step.detailed(" ".join(filter(None, detail))), jobs, workers)


def _check_of(probe: Probe) -> str:
    if probe.turns:
        return "sessions"
    if probe.filler_tokens:
        return "long_prompts"
    if probe.expect:
        return "known_answers"
    return "long_answers" if (probe.max_tokens or 0) >= _LONG_ANSWER_TOKENS else "answers"


def _thinking_modes(traits: Traits, settings: GateSettings) -> tuple[str, ...]:
    has_switch = traits.chat_template is None or _THINKING_SWITCH.search(traits.chat_template)
    return tuple(dict.fromkeys(settings.thinking)) if has_switch else (ONE_MODE,)


def _why(traits: Traits, settings: GateSettings) -> str:
    if settings.probes:
        return "gate.probes names no such probe that suits the model."
    return f"The {settings.depth} depth has no such probe{'' if traits.is_chat else ' for a base model'}."
