"""A variant's task scores, paired item by item with the baseline's."""

from typing import Literal

from quantship.core.models import Frozen

EVALS = "evals"
"""The name of the check, and the first part of its metrics' names."""
EvalVerdict = Literal["pass", "fail", "inconclusive"]


class EvalResult(Frozen):
    """One task's result. Scores run from 0 to 1. It holds no text of any item, so it can be published.

    The baseline's own result compares it with itself. Where there is no baseline, the verdict is `inconclusive`.
    """

    task: str
    n: int
    """The items that both models answered."""
    baseline: float | None
    """The baseline's score on those items."""
    value: float
    recovery: float | None = None
    """`value` divided by `baseline`."""
    interval: tuple[float, float] | None = None
    """The 95% confidence interval of `value` minus `baseline`."""
    flips: int = 0
    lost: int = 0
    """The items on which the variant scores lower than the baseline."""
    gained: int = 0
    verdict: EvalVerdict
    margin: float
    """The largest loss that passes."""
    items_needed: int | None = None
    """For an inconclusive result: about how many items in all would settle it. None if no number would."""
    items_available: int
    """The size of the whole task."""
    stopped_early: bool = False
    baseline_engine: str | None = None
    """Set if the baseline was scored in another engine than the variant."""
    metric: str
    """lm-eval's name of the metric, with any filter after a comma."""
    lm_eval_version: str = ""
    num_fewshot: int = 0
    is_chat: bool = False
    """Whether the prompts went through the chat template."""
    is_own: bool = False
    """Whether the task came from a user's file, and not from lm-eval."""
    dataset: str | None = None
    """The Hub data set of one of lm-eval's tasks."""
    dataset_config: str | None = None
    split: str | None = None


class Flip(Frozen):
    """An item that the variant and the baseline score differently on. Never published."""

    task: str
    item: int
    """The item's position in the task, counted from 1."""
    prompt: str
    expected: str
    baseline_answer: str
    answer: str
    baseline_score: float
    score: float
