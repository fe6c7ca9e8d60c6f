"""The interface of a server whose file can score continuations without the server, which is many times faster."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from quantship.core.process import Job
from quantship.core.step import Step
from quantship.serving.likelihoods import Likelihood


@dataclass(frozen=True)
class LikelihoodScorer:
    step: Step
    """Its inputs hold everything that changes a likelihood, other than the text."""
    score: Callable[[Job, list[tuple[str, str]]], Sequence[Likelihood | None]]
    """Scores pairs of a context and a continuation. None stands for a pair that cannot be scored."""


class ComputesLikelihoods(ABC):
    @abstractmethod
    def make_likelihood_scorer(self, most_tokens: int) -> LikelihoodScorer | None:
        """Return a scorer for pairs of up to `most_tokens`, or None if this build of the engine has none."""
