"""Lints recipes of either format. Each vLLM is started once, however many recipes and targets use it."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal

from pydantic import ValidationError

from quantship.errors import InputError
from quantship.frozen import Frozen
from quantship.gate.report import Verdict
from quantship.lint import own_format, vllm_format
from quantship.lint.ask import ask
from quantship.lint.combination import Combination
from quantship.lint.finding import LintFinding, by_severity, finding_at, gather
from quantship.lint.node import Node
from quantship.lint.vllm_structure import structure_findings
from quantship.recipe.load import Document, check_recipe
from quantship.recipe.vllm import VllmOrigin
from quantship.store.store import Store
from quantship.toolchains.vllm import LOCK, Vllm, ensure_vllm


class LintReport(Frozen):
    schema_version: Literal[1] = 1
    verdict: Verdict
    file: str
    format: Literal["quantship", "vllm"]
    vllm_versions: tuple[str, ...]
    """Those that were asked. None is, where a recipe gives vLLM no flag or variable."""
    combinations: int
    findings: tuple[LintFinding, ...]


@dataclass
class _Work:
    document: Document
    findings: list[LintFinding] = field(default_factory=list)
    commands: dict[Vllm, list[Combination]] = field(default_factory=dict)

    def add(self, combinations: Sequence[Combination], ensure: Callable[[], Vllm]) -> None:
        """Nothing is installed for commands that hold nothing."""
        if any(combination.options or combination.env for combination in combinations):
            self.commands.setdefault(ensure(), []).extend(combinations)


def lint(store: Store, documents: Sequence[Document], version: str | None = None) -> list[LintReport]:
    """`version` takes the place of every vLLM that a recipe names."""
    origin = _release(version)
    works = [_read_vllms(each, origin) if _is_vllms(each) else _read_ours(each, origin) for each in documents]
    for vllm in dict.fromkeys(vllm for work in works for vllm in work.commands):
        answers = iter(ask(store, vllm, [command for work in works for command in work.commands.get(vllm, ())]))
        for work in works:
            commands = work.commands.get(vllm, [])
            work.findings += gather(commands, [next(answers) for _ in commands], vllm.version, work.document)
    return list(map(_report, works))


def _release(version: str | None) -> VllmOrigin | None:
    try:
        return None if version is None else VllmOrigin(version=version.removeprefix("v"))
    except ValidationError:
        example = LOCK.version_of("vllm")
        raise InputError(f"{version!r} is no version of vLLM.", f"Name a release, such as {example}.") from None


def _is_vllms(document: Document) -> bool:
    if not isinstance(document.data, dict):
        raise InputError(f"{document.path} is no recipe: it must hold `key: value` lines.", "Give a recipe's YAML.")
    return vllm_format.is_vllm_format(document.data)


def _read_vllms(document: Document, origin: VllmOrigin | None) -> _Work:
    version = (origin and origin.version) or LOCK.version_of("vllm")
    work = _Work(document, list(structure_findings(document, version)))
    work.add(list(vllm_format.combinations(Node(document.data), version)), lambda: ensure_vllm(origin or VllmOrigin()))
    return work


def _read_ours(document: Document, origin: VllmOrigin | None) -> _Work:
    recipe, problems = check_recipe(document)
    work = _Work(document, [finding_at(document, key, "schema", "error", text) for key, text in problems])
    if recipe is None:
        return work
    if "llama_cpp" in recipe.serve.model_fields_set:
        message = "llama-server's flags are not checked here. The gate tries them."
        work.findings.append(finding_at(document, ("serve", "llama_cpp"), "not-checked", "info", message))
    by_origin: dict[VllmOrigin, list[str | None]] = {}
    for target in own_format.named_targets(recipe):
        own = origin or recipe.vllm.origin_for(target)
        by_origin.setdefault(VllmOrigin() if own.version == LOCK.version_of("vllm") else own, []).append(target)
    variants = own_format.served_variants(recipe)
    for own, targets in by_origin.items():
        commands = [each for target in targets for each in own_format.combinations(recipe.serve.vllm, variants, target)]
        try:
            work.add(commands, functools.partial(ensure_vllm, own, recipe.vllm.container_runtime))
        except InputError as error:
            # Another machine's own vLLM need not be within reach of this one.
            if None in targets or not own.is_own:
                raise
            names = ", ".join(filter(None, targets))
            message = f"The flags for {names} are not checked. {error.cause} Lint there, or give --vllm-version."
            key = ("vllm", "by_target", str(targets[0]))
            work.findings.append(finding_at(document, key, "not-checked", "warning", message))
    return work


def _report(work: _Work) -> LintReport:
    return LintReport(
        verdict="fail" if any(finding.severity == "error" for finding in work.findings) else "pass",
        file=str(work.document.path),
        format="vllm" if _is_vllms(work.document) else "quantship",
        vllm_versions=tuple(dict.fromkeys(vllm.version for vllm in work.commands)),
        combinations=sum(map(len, work.commands.values())),
        findings=tuple(by_severity(work.findings)),
    )
