"""Lints a quantship recipe, a recipe in vLLM's format, or one release's serve commands."""

import shlex
from collections.abc import Iterator, Sequence
from functools import cache, partial
from typing import Literal

from pydantic import ValidationError

from quantship.api.findings import Finding, Verdict
from quantship.core.errors import InputError
from quantship.core.models import Frozen
from quantship.core.store import Store
from quantship.engines.vllm.lint.combinations import (
    Combination,
    LintFinding,
    Option,
    Variable,
    finding_at,
    merge_faults,
    run_vllm_parser,
    sort_by_severity,
)
from quantship.engines.vllm.lint.upstream_format import (
    Node,
    check_structure,
    is_vllm_format,
    list_upstream_combinations,
)
from quantship.engines.vllm.toolchain import LOCK, Vllm, ensure_vllm, parse_version
from quantship.recipe.load import Document, KeyPath, check_recipe
from quantship.recipe.model import Recipe, VllmSettings
from quantship.recipe.profile import Profile, applies, profiles_for, split_options, without_speculation
from quantship.recipe.serve import EngineServing, Flags
from quantship.recipe.variants import BASELINE, CHECKPOINT_VARIANTS, canonical_name, is_checkpoint, is_tuned_nvfp4

OTHER_TARGET = "any other"
_SECTION = ("serve", "vllm")


class LintReport(Frozen):
    schema_version: Literal[1] = 1
    verdict: Verdict
    file: str
    format: Literal["quantship", "vllm"]
    vllm_versions: tuple[str, ...]
    """The vLLM versions used. Empty if the recipe gives vLLM no flags or variables."""
    combinations: int
    findings: tuple[LintFinding, ...]


def choose_vllm(
    version: str | None, command: str | None, image: str | None, container_runtime: str | None
) -> VllmSettings | None:
    options = {"version": version and version.removeprefix("v"), "command": command, "image": image}
    given = {name: value for name, value in options.items() if value is not None}
    if len(given) > 1:
        raise InputError(
            "Several options specify which vLLM to lint with.",
            "Pass only one of --vllm-version, --vllm-command and --vllm-image.",
        )
    if container_runtime and not image:
        raise InputError(
            "--container-runtime is only for --vllm-image.", "Pass --vllm-image, or remove --container-runtime."
        )
    if not given:
        return None
    try:
        return VllmSettings.model_validate(given | {"container_runtime": container_runtime or "docker"})
    except ValidationError as error:
        if version is not None:
            example = LOCK.version_of("vllm")
            raise InputError(
                f"{version!r} is not a vLLM version.", f"Pass a vLLM version number, such as {example}."
            ) from None
        problem = error.errors()[0]["msg"].removeprefix("Value error, ")
        raise InputError(
            f"--vllm-command cannot be used: {problem}.", "Pass the command that starts vLLM, without `serve`."
        ) from error


def lint(store: Store, document: Document, chosen: VllmSettings | None = None) -> LintReport:
    """Lint a recipe with the vLLM that the user has `chosen`, or else with quantship's pinned version."""
    if not isinstance(document.data, dict):
        raise InputError(f"{document.path} is not a recipe: expected `key: value` lines.", "Pass a recipe's YAML file.")
    settings, is_upstream = chosen or VllmSettings(), is_vllm_format(document.data)
    get_vllm = cache(partial(ensure_vllm, settings.origin_for(None), settings.container_runtime))
    if is_upstream:
        version = get_vllm().version if settings.is_own else settings.version or LOCK.version_of("vllm")
        findings = list(check_structure(document, version))
        commands = list(list_upstream_combinations(Node(document.as_typed), version))
    else:
        findings, commands = _read_quantship_format(document, chosen)
    vllm = get_vllm() if any(command.has_settings for command in commands) else None
    if vllm:
        findings += merge_faults(commands, run_vllm_parser(store, vllm, commands), vllm.version, document)
    return LintReport(
        verdict="fail" if any(finding.severity == "error" for finding in findings) else "pass",
        file=str(document.path),
        format="vllm" if is_upstream else "quantship",
        vllm_versions=(vllm.version,) if vllm else (),
        combinations=len(commands) if vllm else 0,
        findings=tuple(sort_by_severity(findings)),
    )


def suggest_older_vllm(document: Document, report: LintReport) -> str | None:
    """Return a hint to lint with the recipe's oldest supported vLLM, if a newer vLLM refused a flag."""
    oldest = Node(document.as_typed)["model"]["min_vllm_version"].text
    refusing = (each.vllm_version for each in report.findings if each.severity == "error" and each.vllm_version)
    if any(() < parse_version(oldest) < parse_version(version) for version in refusing):
        return f"The recipe supports vLLM {oldest} and later. To lint with that version, add --vllm-version {oldest}."
    return None


def _read_quantship_format(
    document: Document, chosen: VllmSettings | None
) -> tuple[list[LintFinding], list[Combination]]:
    recipe, problems = check_recipe(document)
    findings = [finding_at(document, key, "schema", "error", text) for key, text in problems]
    if recipe is None:
        return findings, []
    if "llama_cpp" in recipe.serve.model_fields_set:
        message = "Lint does not check llama-server's flags. The gate tests them when it starts the server."
        findings.append(finding_at(document, ("serve", "llama_cpp"), "not-checked", "info", message))
    variants, commands = list_served_variants(recipe), list[Combination]()
    for target in list_named_targets(recipe):
        # Skip targets with a custom vLLM, which may have flags that quantship's pinned version lacks.
        if chosen or target not in recipe.vllm.by_target or not recipe.vllm.origin_for(target).is_own:
            commands += list_combinations(recipe.serve.vllm, variants, target)
    if variants and not chosen:
        findings += _warn_about_custom_vllms(document, recipe.vllm)
    return findings, commands


def _warn_about_custom_vllms(document: Document, settings: VllmSettings) -> Iterator[LintFinding]:
    """Warn about each custom vLLM in the recipe, which lint does not run, and give the flag that would run it."""
    locked = LOCK.version_of("vllm")
    for target in (None, *settings.by_target):
        origin = settings.origin_for(target)
        if origin.command:
            name, value = "command", shlex.join(origin.command)
        elif origin.image:
            name, value = "image", origin.image
        elif origin.version and parse_version(origin.version) != parse_version(locked):
            name, value = "version", origin.version
        else:
            continue
        flags = f"The flags for {target}" if target else "The flags"
        outcome = (
            "are not checked" if target and origin.is_own else f"are checked with quantship's pinned vLLM {locked}"
        )
        message = (
            f"{flags} {outcome}, because lint does not install or run a vLLM that a recipe specifies. "
            f"If you trust the recipe's vLLM {name}, pass --vllm-{name} {shlex.quote(value)}."
        )
        key = ("vllm", "by_target", target, name) if target else ("vllm", name)
        yield finding_at(document, key, "not-checked", "warning", message)


def list_served_variants(recipe: Recipe) -> list[str]:
    """List the variants that vLLM may serve.

    This includes variants named only by an override or a speculative mode, because --quant can add them.
    """
    serving = recipe.serve.vllm
    conditions = [mode.variants for mode in serving.speculative.values()] + [o.variants for o in serving.overrides]
    named = {canonical_name(name) for names in [recipe.variants or CHECKPOINT_VARIANTS, *conditions] for name in names}
    checkpoints = [name for name in CHECKPOINT_VARIANTS if name in named] + sorted(filter(is_tuned_nvfp4, named))
    return [BASELINE, *checkpoints] if checkpoints or "vllm" in recipe.serve.model_fields_set else []


def list_named_targets(recipe: Recipe) -> list[str | None]:
    """List the targets that the recipe names, followed by None for any other machine."""
    in_overrides = (target for override in recipe.serve.vllm.overrides for target in override.targets)
    return [*dict.fromkeys([*recipe.targets, *in_overrides, *recipe.vllm.by_target]), None]


def list_combinations(serving: EngineServing, variants: Sequence[str], target: str | None) -> Iterator[Combination]:
    for variant in variants:
        profiles = list(profiles_for(serving, variant, target))
        # The gate also starts each speculative profile without speculation, to compare answers.
        plain = {profile.features for profile in profiles if not profile.speculative}
        profiles += [without_speculation(serving, p, variant, target) for p in profiles if p.features not in plain]
        for profile in profiles:
            yield _make_combination(serving, profile, variant, target)


def _make_combination(serving: EngineServing, profile: Profile, variant: str, target: str | None) -> Combination:
    mode = profile.speculative.mode if profile.speculative else None
    parts: dict[KeyPath, Flags] = {_SECTION: serving}
    parts |= {(*_SECTION, "features", name): serving.features[name] for name in profile.features}
    if mode:
        parts[*_SECTION, "speculative", mode] = serving.speculative[mode]
    parts |= {
        (*_SECTION, "overrides", str(position)): override
        for position, override in enumerate(serving.overrides)
        if applies(override, variant, target, mode)
    }
    options = [Option(words, (*key, "args")) for key, part in parts.items() for words in split_options(part.args)]
    if profile.speculative:
        here = (*_SECTION, "speculative", profile.speculative.mode)
        json_keys: dict[str, KeyPath] = {"method": (*here, "method")}
        json_keys |= {
            name: (*key, "options", name) for key, part in parts.items() for name in getattr(part, "options", ())
        }
        options.append(Option(profile.speculative.vllm_args(), here, json_keys))
    env = {
        name: Variable(value, (*key, "env", name)) for key, part in parts.items() for name, value in part.env.items()
    }
    choices = {"variant": variant, "target": target or OTHER_TARGET, "profile": profile.name}
    return Combination(choices, tuple(options), env)


def lint_release(store: Store, vllm: Vllm, recipe: Recipe, variants: Sequence[str], target: str) -> list[Finding]:
    """Lint the commands that would serve `variants` on `target`. Variants that vLLM cannot serve are ignored."""
    served = [name for name in variants if name == BASELINE or is_checkpoint(name)]
    commands = list(list_combinations(recipe.serve.vllm, served, target))
    findings = []
    for finding in sort_by_severity(merge_faults(commands, run_vllm_parser(store, vllm, commands), vllm.version)):
        message = f"vLLM {vllm.version}: {finding.message}"
        if finding.places:
            message += f" See {' and '.join(map(str, finding.places))} in the recipe."
        findings.append(Finding(check=finding.check, severity=finding.severity, message=message))
    return findings
