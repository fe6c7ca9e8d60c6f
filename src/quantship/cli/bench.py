"""`quantship bench`: benchmark a model file or a running server, and print the results."""

from pydantic import TypeAdapter, ValidationError
from rich import box
from rich.console import Console
from rich.table import Column, Table

from quantship.api.findings import report_of
from quantship.api.speed import Speed
from quantship.cli.options import BenchOptions
from quantship.cli.terminal import (
    list_errors,
    make_console,
    print_error,
    print_finding,
    print_json,
    refuse_options,
    showing_progress,
)
from quantship.core.errors import ExitStatus, InputError
from quantship.core.files import home_folder
from quantship.core.machine import target_of, this_machine
from quantship.core.store import Store
from quantship.engines.endpoint import open_endpoint
from quantship.pipeline.bench import ArtifactServers, SpeculationPair, measure_speed
from quantship.recipe.fields import TargetNames
from quantship.recipe.gate import BenchmarkSettings
from quantship.recipe.load import load_recipe
from quantship.recipe.model import Recipe
from quantship.recipe.serve import Speculation
from quantship.registry import ENGINES
from quantship.release.card.speed import describe_gpus, list_notes, make_tables
from quantship.release.card.table import busy_mark
from quantship.serving.server import Server
from quantship.stages.speed.limits import check_minimum_speed, warn_of_unreliable_speed


def run(options: BenchOptions) -> ExitStatus:
    _check_options(options)
    recipe, store, requested = load_recipe(options.recipe), Store(home_folder()), _parse_targets(options.targets or [])
    settings = _override_settings(recipe.benchmark, options)
    server: Server
    pairs: list[SpeculationPair] = []
    with showing_progress(options.verbose):
        if options.artifact:
            _require_target(requested, {target_of(this_machine()), "cpu"})
            served = ArtifactServers(store, _override_recipe(recipe, options.draft, requested), options.artifact)
            _require_target(requested, {served.target})
            server, pairs = served.make_servers(options.profile)
        else:
            server = open_endpoint(options.endpoint or "", options.model)
        speed, failure = measure_speed(store, server, pairs, settings)
    report = report_of(
        [*check_minimum_speed(speed, settings.limits_on(speed.target)), *warn_of_unreliable_speed(speed)]
    )
    unmeasured = [target for target in requested or recipe.targets if target != speed.target]
    console = make_console(stderr=options.as_json)
    _print_speed(console, server, speed)
    for finding in report.findings:
        print_finding(console, finding.check, finding)
    for note in report.not_run:
        console.print(f"Not run: {note.check}. {note.reason}")
    if unmeasured:
        console.print(f"Not measured on {', '.join(unmeasured)}: this machine's hardware is {speed.target}.")
    status = ExitStatus.PASSED if report.passed else ExitStatus.REJECTED
    if failure:
        print_error(failure)
        status = failure.exit_status
    elif any(gap.is_void for gap in speed.not_measured):
        status = ExitStatus.FAILED
    if options.as_json:
        print_json(
            verdict="fail" if status else "pass",
            engine=server.engine,
            profile=server.profile.name,
            **speed.model_dump(mode="json"),
            targets_not_measured=unmeasured,
            findings=report.findings,
            not_run=report.not_run,
            errors=list_errors(failure),
        )
    return status


def _check_options(options: BenchOptions) -> None:
    if (options.artifact is None) == (options.endpoint is None):
        raise InputError(
            "quantship bench needs exactly one model to benchmark.",
            "Give a GGUF file, an NVFP4 or FP8 folder, or --endpoint URL.",
        )
    if options.artifact:
        refuse_options("a file or a folder", model=options.model)
    else:
        refuse_options("--endpoint", profile=options.profile, draft=options.draft, target=options.targets)


def _parse_targets(names: list[str]) -> tuple[str, ...]:
    try:
        return TypeAdapter[tuple[str, ...]](TargetNames).validate_python(names)
    except ValidationError as error:
        raise InputError(
            f"--target: {_describe_first_error(error)}.", "Name a known target, or remove --target."
        ) from error


def _require_target(requested: tuple[str, ...], present: set[str]) -> None:
    if requested and not present.intersection(requested):
        raise InputError(
            f"Cannot benchmark on {', '.join(requested)}: the engine can use only {' or '.join(sorted(present))} here.",
            "Run on a machine with that hardware, or remove --target. "
            "`quantship doctor` lists this machine's hardware.",
        )


def _override_settings(settings: BenchmarkSettings, options: BenchOptions) -> BenchmarkSettings:
    fields = dict(settings)
    if not options.sweep:
        fields |= {"prompt_lengths": (), "streams": ()}
    for name in ("prompt_tokens", "output_tokens", "prompt_lengths", "streams"):
        if (value := getattr(options, name)) not in (None, []):
            fields[name] = value
    try:
        return BenchmarkSettings.model_validate(fields)
    except ValidationError as error:
        flag = f"--{str(error.errors()[0]['loc'][0]).replace('_', '-')}"
        raise InputError(f"{flag}: {_describe_first_error(error)}.", f"Correct {flag}.") from error


def _describe_first_error(error: ValidationError) -> str:
    return error.errors()[0]["msg"].removeprefix("Value error, ")


def _override_recipe(recipe: Recipe, draft: str | None, targets: tuple[str, ...]) -> Recipe:
    """Apply --target cpu and --draft."""
    if "cpu" in targets and target_of(this_machine()) not in targets:
        for engine in ENGINES:
            recipe = engine.restrict_to_cpu(recipe)
    if not draft:
        return recipe
    only_draft = {"speculative": {"draft": Speculation(method="draft_model", draft=draft)}, "profiles": {}}
    engines = {name: serving.model_copy(update=only_draft) for name, serving in recipe.serve}
    return recipe.model_copy(update={"serve": recipe.serve.model_copy(update=engines)})


def _print_speed(console: Console, server: Server, speed: Speed) -> None:
    console.print(f"\n{server.model} {server.label}, in {server.engine} on {speed.target}", style="bold")
    mark = busy_mark(speed)
    console.print(
        f"Decode {speed.decode_tokens_per_s:,.1f} ±{speed.decode_error:,.1f}{mark} and "
        f"prefill {speed.prefill_tokens_per_s:,.0f} ±{speed.prefill_error:,.0f}{mark} tokens/s: one stream, "
        f"{speed.prompt_tokens} tokens in and {speed.output_tokens} out, {speed.repeats} repeats."
    )
    if sentence := describe_gpus(speed):
        console.print(sentence)
    for table in make_tables(speed):
        shown = Table(*(Column(heading, justify="right") for heading in table[0]), box=box.SIMPLE_HEAD)
        for row in table[1:]:
            shown.add_row(*row)
        console.print(shown, soft_wrap=False)
    for note in list_notes(speed):
        console.print(note)
    if server.is_external:
        console.print("Other load on the endpoint may lower these speeds; quantship cannot detect it.", style="dim")
    if not (speed.is_tight or speed.other_load):
        console.print(
            "The timings vary widely. Stop other programs, or allow more repeats in the recipe's benchmark section."
        )
    for gap in speed.not_measured:
        if not gap.is_void:
            console.print(f"Not measured with {gap.point}. {gap.reason}", style="dim")
