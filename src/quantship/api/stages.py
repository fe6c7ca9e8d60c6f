"""The Stage interface, and the data types that the gate passes to its stages.

A new stage subclasses `Stage`, and is listed in `STAGES` in registry.py.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

from quantship.api.emulation import Emulation
from quantship.api.estimates import Forecast
from quantship.api.fidelity import Control, Reference
from quantship.api.findings import Answer, Fidelity, Finding, GateReport, Metric, NotRun, Session
from quantship.api.fine_tune import BaseModel
from quantship.core.store import Store
from quantship.core.toolchain import Toolchain
from quantship.corpus.text import Text
from quantship.recipe.gate import Depth, GateSettings, register_checks
from quantship.recipe.model import Recipe
from quantship.serving.server import Server
from quantship.source.checkpoint import Checkpoint
from quantship.source.task import Task

M = TypeVar("M")
"""The type of a stage's measurement."""


@dataclass(frozen=True)
class Trial:
    """One variant on one server, as the input to one run of the gate."""

    variant: str
    """The variant under test. It can differ from the server's: a GGUF repack is served as a proxy for NVFP4."""
    server: Server
    limit_bits: float | None = None
    """The bits per weight that select the fidelity limits, if not the file's own."""
    plain: Server | None = None
    """For a speculative profile: the same server without speculation."""
    is_plain_of_another: bool = False
    """Whether a speculative profile will be compared with this one. If so, its greedy answers are collected too."""
    another_profile_passed: bool = False
    needed_exercises: frozenset[str] | None = None
    """For a baseline that defers its answers: the groups of test prompts that variants have needed so far."""
    is_ours: bool = True
    """Whether quantship made the file from the baseline. If not, a fault may also come from the file's conversion."""
    emulator: Callable[[Toolchain], Emulation] | None = None
    """Scores the variant's own files in torch, if its format can."""
    is_released: bool = True
    """False for a baseline that is served only for comparison."""
    measure_control: Callable[[Reference], Control | NotRun | None] | None = None
    """`HasControls.measure_control` for the served file, if its format has that."""
    source_text: Text | None = None
    """The evaluation text, if this engine does not serve the source. The reference then comes from transformers."""
    why_unserved: str | None = None
    """For a baseline whose server is not to be started: the reason. Only the stages that need no server run."""
    is_only_for_scale: bool = False
    """True for the proxy of a variant that another engine has scored. Its run decides nothing."""


@dataclass(frozen=True)
class Origin:
    """The source checkpoint, and the toolchain that runs it in transformers."""

    checkpoint: Checkpoint
    toolchain: Callable[[], Toolchain]
    allow_code: bool
    base: BaseModel | None = None
    task: Task = "generation"


@dataclass(frozen=True)
class PreviousResult:
    """One variant's results in the previous release, as far as they can be compared with this release's."""

    release: str
    fidelity: Fidelity | None
    transcripts: tuple[Answer | Session, ...] = ()
    stand_ins: tuple[Answer | Session, ...] = ()
    """For a baseline: its closest variant's transcripts, which stand in for the answers that it deferred."""
    has_transformers_reference: bool = False


@dataclass(frozen=True)
class Baseline:
    """The unquantized model in one engine, after it has passed the gate."""

    server: Server
    reference: Reference | None = None
    measurements: Mapping[str, Any] = field(default_factory=dict)
    """Each stage's measurement of the baseline, by stage name."""
    why_unserved: str | None = None

    def measurement_of(self, stage: "type[Stage[M]]") -> M | None:
        return self.measurements.get(stage.name)


@dataclass(frozen=True)
class StageContext:
    """The inputs of one run of the gate, and the results of the stages so far."""

    store: Store
    settings: GateSettings
    origin: Origin | None
    trial: Trial
    baseline: Baseline | None = None
    is_baseline: bool = False
    text: Text | None = None
    """The evaluation text. Like `previous`, it is set only for the baseline."""
    previous: PreviousResult | None = None
    report: GateReport = field(default_factory=lambda: GateReport(findings=()))
    measurements: Mapping[str, Any] = field(default_factory=dict)
    """The measurements so far in this run, by stage name."""
    recipe: Recipe = field(default_factory=Recipe)
    """For a stage that has a section of its own."""

    def measurement_of(self, stage: "type[Stage[M]]") -> M | None:
        return self.measurements.get(stage.name)


@dataclass(frozen=True)
class Skipped:
    """A stage's measurement that could not be made. Unlike a NotRun, it is kept for `judge` and for the variants."""

    reason: str


@dataclass(frozen=True)
class Judgement:
    notes: Sequence[Finding | NotRun] = ()
    metrics: Sequence[Metric] = ()
    details: Mapping[str, Any] = field(default_factory=dict)
    """Values for the GateReport fields of the built-in stages, such as `fidelity` and `rates`."""


class Work(NamedTuple):
    """A stage's work on one served file, from which `plan` estimates its time."""

    prompt_tokens: int
    output_tokens: int
    tool_starts: int = 0


class Stage(ABC, Generic[M]):
    """One step of the gate. It runs on the baseline and then on each variant, and keeps no state."""

    name: ClassVar[str]
    checks: ClassVar[tuple[str, ...]] = ()
    """Listed as not run when the gate skips the stage. `gate.required_checks` accepts these names."""
    tasks: ClassVar[tuple[Task, ...]] = ("generation",)
    """The kinds of model that the stage tests. For any other, the gate leaves it out."""
    min_depth: ClassVar[Depth] = "quick"
    stops_on_failure: ClassVar[bool] = False
    """Whether an error in this stage skips the later ones. A crash or an unloadable file always does."""
    depends_on_profile: ClassVar[bool] = True
    """After an error, the gate repeats these stages without the profile's flags, to see if the flags are to blame."""
    needs_server: ClassVar[bool] = True
    """Whether the stage is skipped for a baseline that is not served."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        register_checks(cls.checks)

    @abstractmethod
    def measure(self, server: Server, context: StageContext) -> M | NotRun:
        """Collect the evidence through the step store, so that a rerun with other limits does not start the server."""

    @abstractmethod
    def judge(self, measured: M, baseline: M | None, settings: GateSettings) -> Judgement:
        """Turn a measurement into findings and metrics, without any I/O.

        `baseline` is this stage's measurement of the baseline.
        """

    def check_recipe(self, recipe: Recipe) -> None:
        """Raise InputError for a mistake in the stage's settings or files. Install and download nothing."""
        return

    def set_up(self, store: Store, recipe: Recipe) -> None:
        """Install the stage's tools and fetch its data, so that a mistake shows before any weights are downloaded."""
        return

    def estimate_work(self, forecast: Forecast, is_on_cpu: bool, store: Store | None) -> Work | None:
        """Return the work that `plan` is to list under the stage's name. With a store, tools may be set up for that."""
        return None

    def applies(self, context: StageContext) -> bool:
        """Whether the stage runs in this trial. If it does not, its checks are not listed as not run."""
        return True

    def prepare(self, context: StageContext) -> M | None:
        """Do work that needs the device before the trial's server starts, to save a restart.

        `context.measurement_of` returns the result until `measure` has run.
        """
        return None

    def skipped_checks(self, context: StageContext) -> tuple[str, ...]:
        return self.checks
