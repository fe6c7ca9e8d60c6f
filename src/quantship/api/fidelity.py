"""Reference logits, stored fidelity scores, and the interface of a server that can score its own file."""

import json
import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from quantship.api.artifact import Artifact
from quantship.api.findings import Blame, Fidelity, Notes, NotRun
from quantship.api.formats import Context
from quantship.core.errors import BadArtifactError
from quantship.core.models import Frozen
from quantship.core.process import Job
from quantship.core.step import Output, StoredFile
from quantship.core.store import Store
from quantship.corpus.text import Text
from quantship.serving.server import Needs
from quantship.source.checkpoint import Checkpoint

_RESULT = "result.json"
TOP = 20
"""The number of tokens in a list of the likeliest ones. It is vLLM's default --max-logprobs."""
NOT_FINITE = "it produces NaN or infinite logits"


@dataclass(frozen=True)
class Reference:
    """The baseline's next-token distributions on the evaluation text, which variants are scored against."""

    text: Text
    file: StoredFile
    fidelity: Fidelity


@dataclass(frozen=True)
class SourceComparison:
    """The result of comparing a converted baseline's logits with the source's in transformers."""

    notes: Notes
    fidelity: Fidelity | None = None
    reference: Reference | None = None
    """The baseline's own reference, from the same pass over the text."""


class CacheTypes(NamedTuple):
    keys: str
    values: str

    def __str__(self) -> str:
        return self.keys if self.keys == self.values else f"{self.keys} keys, {self.values} values"


EIGHT_BIT_CACHE = CacheTypes("q8_0", "q8_0")


class Control(Frozen):
    """A file that was quantized from the baseline only to be scored. It shows what a sound file loses on this model."""

    name: str
    """For messages: "the baseline in Q4_K_M, with an importance matrix"."""
    fidelity: Fidelity
    size_bytes: int
    layer_bits_per_weight: float
    layout_digest: str = ""
    """The hash of its tensors' types."""


class HasControls(ABC):
    """A mixin for a Format whose files get their fidelity limits from a control."""

    @abstractmethod
    def measure_control(
        self, artifact: Artifact, context: Context, reference: Reference, *, is_ours: bool
    ) -> Control | NotRun | None:
        """Score a sound file of the artifact's types. Return None if the artifact is not quantized."""


class FileContents(Protocol):
    @property
    def layer_bits_per_weight(self) -> float: ...

    @property
    def embedding_type(self) -> str | None: ...

    @property
    def output_type(self) -> str | None: ...


class FileAccess(ABC):
    """A mixin for a Server whose file was converted from the source, and can be scored without the server.

    Such scores use full logits, and of the profile's flags only the KV cache types. Any other server is scored by its
    prompt logprobs, or not at all.
    """

    @abstractmethod
    def read_contents(self, artifact: Artifact | None = None) -> FileContents:
        """Describe the served file, or another artifact of the same format."""

    @abstractmethod
    def compute_reference(self, store: Store, text: Text) -> Reference: ...

    @abstractmethod
    def measure_fidelity(self, store: Store, reference: Reference, cache: CacheTypes | None = None) -> Fidelity:
        """Score the file, by default with an unquantized KV cache."""

    def exceeds_memory(self, needs: Needs) -> bool:
        """Whether the file is too large to be served here. It can still be scored, since that reads it in batches."""
        return False

    def read_cache_types(self) -> CacheTypes | None:
        """Return the profile's KV cache types, or None if they are the engine's default."""
        return None

    @abstractmethod
    def measure_floor(
        self, store: Store, reference: Reference, file: FileContents, *, with_layers: bool = False
    ) -> Fidelity | None:
        """Score a copy of this baseline whose embedding and output tensor have the file's types.

        Its layers stay as they are, or with `with_layers` get the most precise quantized type.
        """

    @abstractmethod
    def measure_stock_quant(self, store: Store, reference: Reference, unlike: str) -> Control | None:
        """Quantize this baseline to a common type other than `unlike`, without an importance matrix, and score it."""

    @abstractmethod
    def compare_with_source(
        self, store: Store, text: Text, checkpoint: Checkpoint, allow_code: bool
    ) -> SourceComparison:
        """Compare this baseline with the source on the start of `text`, and compute its reference in the same pass."""

    @abstractmethod
    def blame_for_weights(self) -> Blame:
        """Return the step that last changed the file's weights."""


def write_scores(job: Job, scores: dict[str, float]) -> None:
    is_finite = all(map(math.isfinite, scores.values()))
    (job.folder / _RESULT).write_text(json.dumps(scores if is_finite else {"fault": NOT_FINITE}))


def read_scores(output: Output) -> dict[str, Any]:
    result: dict[str, Any] = json.loads(output.files[_RESULT].path.read_text())
    if "fault" in result:
        raise unscorable_error(result["fault"])
    return result


def unscorable_error(reason: str) -> BadArtifactError:
    return BadArtifactError("fidelity", f"The model cannot be scored: {reason}.")
