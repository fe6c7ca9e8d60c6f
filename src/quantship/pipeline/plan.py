"""Plans a release: merges the recipe and the options, chooses the engines, and rejects what cannot be built."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from pydantic import ValidationError

from quantship.api.engines import Engine
from quantship.api.formats import Format
from quantship.api.manifest import Skipped
from quantship.core.driver import require_working_driver
from quantship.core.errors import InputError, Problems, QuantshipError, raise_together
from quantship.core.machine import Machine, target_of, this_machine
from quantship.manifest.repo_kinds import check_repo_kinds
from quantship.pipeline import retrieval
from quantship.pipeline.machine_setup import require_setup
from quantship.pipeline.settings import check_settings
from quantship.recipe.gate import Depth, GateSettings, Limits
from quantship.recipe.load import DEFAULT_RECIPE, load_recipe
from quantship.recipe.model import DATASET_PREFIX, Recipe, SourceSettings, is_hub_name
from quantship.recipe.profile import profiles_for
from quantship.recipe.variants import BASELINE, add_tuning, canonical_name
from quantship.registry import BASELINE_FORMAT, ENGINES, FORMATS, engine_named, format_of, spec_of
from quantship.source.mends import open_source
from quantship.source.preflight import inspect_source
from quantship.source.retrieval import read_retrieval
from quantship.source.source import MissingShardsError, Source
from quantship.source.tensors import Entries
from quantship.stages.behaviour.probes import chosen_probes
from quantship.stages.speed.points import require_context
from quantship.stages.trial import Scope, select_profiles


@dataclass(frozen=True)
class Engines:
    """The engines that a release uses on one target, by name."""

    target: str
    used: tuple[str, ...]
    baselines: tuple[str, ...]
    """The engines in `used` that also serve the unquantized model."""

    @property
    def in_use(self) -> list[Engine]:
        return [engine_named(name) for name in self.used]

    @property
    def with_baseline(self) -> list[Engine]:
        return [engine_named(name) for name in self.baselines]

    @property
    def need_conversion(self) -> bool:
        """Whether the source must be converted to the baseline's format."""
        return bool(self.loading(BASELINE_FORMAT))

    @property
    def text_format(self) -> Format:
        """The format whose toolchain reads the source's tokenizer."""
        return BASELINE_FORMAT if self.need_conversion else self.in_use[0].format

    def loading(self, format: Format) -> list[Engine]:
        return [engine for engine in self.in_use if engine.loads(format)]

    def baseline_engine(self, format: Format) -> Engine:
        """Return the engine in which the baseline must pass before variants of this format are built."""
        engines = [*self.loading(format), *self.loading(format.proxy_format or format)]
        return next(engine for engine in engines if engine.name in self.baselines)

    def without(self, engine: Engine, formats: Sequence[Format], *, only_as_baseline: bool = False) -> "Engines":
        """Leave out an engine, and add those that load the proxies of its `formats`."""
        used = [each for each in self.in_use if only_as_baseline or each is not engine]
        return _add_proxies(self.target, formats, used, [each for each in self.with_baseline if each is not engine])


def choose_engines(recipe: Recipe, variants: Collection[str], source: Source, machine: Machine) -> Engines:
    """Choose the engines for a release. Raise InputError if an engine that the recipe requires cannot run."""
    formats = [format_of(name) for name in variants if name != BASELINE] or [BASELINE_FORMAT]
    required = [engine for engine in ENGINES if engine.is_required(recipe)]
    required = [engine for engine in required if BASELINE in variants or any(map(engine.loads, formats))]
    for engine in required:
        if not engine.can_run(recipe, target_of(machine), bool(machine.gpus)):
            cause, next_step = engine.why_unavailable()
            raise InputError(f"The recipe requires {engine.title}. {cause}", next_step)
    return choose_engines_for(formats, recipe, source, machine, required)


def choose_engines_for(
    formats: Sequence[Format], recipe: Recipe, source: Source | None, machine: Machine, also: Collection[Engine] = ()
) -> Engines:
    """Choose the engines for these formats.

    If no engine can serve both a format's variants and the source, add an engine that loads the format's proxy.
    """
    target = target_of(machine)
    wanted = [engine for engine in ENGINES if engine in also or any(map(engine.loads, formats))]
    used = [engine for engine in wanted if engine.can_run(recipe, target, bool(machine.gpus))]
    baselines = [engine for engine in used if not source or engine.can_serve_source(recipe, source, machine)]
    return _add_proxies(target, formats, used, baselines)


def _add_proxies(target: str, formats: Sequence[Format], used: list[Engine], baselines: list[Engine]) -> Engines:
    for format in formats:
        if not any(engine.loads(format) for engine in baselines):
            proxies = [engine for engine in ENGINES if format.proxy_format and engine.loads(format.proxy_format)]
            if not proxies:
                raise InputError(*next(engine for engine in ENGINES if engine.loads(format)).why_unavailable())
            used, baselines = [*used, proxies[0]], [*baselines, proxies[0]]
    return Engines(target, _names_in_order(used), _names_in_order(baselines))


def _names_in_order(engines: Collection[Engine]) -> tuple[str, ...]:
    return tuple(engine.name for engine in ENGINES if engine in engines)


def scope_of(variant: str, released: Collection[str], recipe: Recipe) -> Scope:
    """Return which profiles a variant is served with. A baseline that is not released skips the speculative ones."""
    if recipe.gate.depth == "static":
        return "first"
    return "all" if variant in released else "plain"


@dataclass(frozen=True)
class Selection:
    names: tuple[str, ...]
    are_defaults: bool
    """Whether these are the default variants. If so, one that cannot be built is skipped, and is not an error."""
    skipped: tuple[Skipped, ...] = ()

    @property
    def quants(self) -> tuple[str, ...]:
        return tuple(name for name in self.names if name != BASELINE)

    def of(self, format: Format) -> tuple[str, ...]:
        return tuple(name for name in self.quants if format_of(name) is format)

    def with_known_names(self, recipe: Recipe) -> "Selection":
        obstacles = (format.check_names(self.of(format), recipe) for format in FORMATS)
        return self.without({name: error for by_name in obstacles for name, error in by_name.items()})

    def adapted_to(self, source: Source, entries: Entries) -> "Selection":
        if not self.are_defaults:
            return self
        names, skipped = self.names, self.skipped
        for format in FORMATS:
            changes = format.adapt_defaults(self.of(format), source, entries)
            names = tuple(name for name in dict.fromkeys((*changes.added, *names)) if name not in changes.skipped)
            skipped += tuple(Skipped(name=name, reason=reason) for name, reason in changes.skipped.items())
        return replace(self, names=names, skipped=skipped)

    def without(self, errors: Mapping[str, QuantshipError | None]) -> "Selection":
        obstacles = {name: error for name, error in errors.items() if error}
        if obstacles and (not self.are_defaults or len(obstacles) == len(self.names)):
            raise_together(
                [error for error in obstacles.values() if isinstance(error, InputError) and not self.are_defaults]
            )
            raise next(iter(obstacles.values()))
        names = tuple(name for name in self.names if name not in obstacles)
        skipped = tuple(Skipped(name=name, reason=error.cause) for name, error in obstacles.items())
        return replace(self, names=names, skipped=self.skipped + skipped)


@dataclass(frozen=True)
class Request:
    """A source, a recipe and the variants to make, before a machine is chosen."""

    source: Source
    recipe: Recipe
    variants: Selection

    def spans_gpus(self, target: str) -> bool:
        """Whether any profile's flags set how a model is split over GPUs."""
        return any(
            engine.spans_gpus(profile)
            for engine in ENGINES
            for name in (BASELINE, *self.variants.names)
            for profile in profiles_for(engine.serving(self.recipe), name, target)
        )

    def on_this_machine(self, builder: Machine | None = None) -> "Plan":
        """Plan the request for this machine. Pass `builder` if another machine has built the files."""
        require_working_driver(this_machine())  # first, since a broken driver looks like a machine without GPUs
        plan = self._plan(this_machine(), builder or this_machine())
        require_setup(self.recipe, () if builder else plan.variants.quants, plan.engines.in_use)
        return plan

    def on_another_machine(self, machine: Machine) -> "Plan":
        return replace(self._plan(machine, machine), elsewhere=machine)

    def _plan(self, machine: Machine, builder: Machine) -> "Plan":
        source, recipe = self.source, self.recipe
        obstacles = {name: format_of(name).check_machine(name, source, recipe, builder) for name in self.variants.names}
        variants = self.variants.without(obstacles)
        return Plan(source, recipe, variants, choose_engines(recipe, variants.names, source, machine), builder)


@dataclass(frozen=True)
class Plan(Request):
    """A request, with the variants and engines that are possible on a machine."""

    engines: Engines
    builder: Machine
    elsewhere: Machine | None = None
    """The machine of a plan that is only shown, if it is not this one."""
    notes: tuple[str, ...] = ()
    """Warnings about the servers."""

    @property
    def machine(self) -> Machine:
        return self.elsewhere or this_machine()

    def without(self, errors: Mapping[str, QuantshipError | None]) -> "Plan":
        """Skip the default variants that have an error, and the engines that only they needed."""
        if (variants := self.variants.without(errors)) == self.variants:
            return self
        engines = choose_engines(self.recipe, variants.names, self.source, self.machine)
        return replace(self, variants=variants, engines=engines)

    def scope(self, variant: str) -> Scope:
        return scope_of(variant, self.variants.names, self.recipe)

    def is_needed_to_the_end(self, variant: str) -> bool:
        """Whether low-disk mode must keep the variant, because the others are made from it or compared with it."""
        return variant in (BASELINE, self.recipe.gate.reference)

    def served_by(self, engine: Engine) -> list[str]:
        baseline = [BASELINE] if engine.name in self.engines.baselines else []
        return [*baseline, *(name for name in self.variants.quants if engine.loads(format_of(name)))]

    def warnings(self) -> list[str]:
        bases = reversed(self.source.with_merged_bases()[1:])
        notes = [f"In the base model: {mend.description}" for base in bases for mend in base.mends]
        notes += [mend.description for mend in self.source.mends]
        notes += retrieval.list_warnings(self.source, self.recipe)
        for name in self.variants.names:
            notes += format_of(name).warnings(name, self.source, self.recipe, self.builder)
        if absent := [target for target in self.recipe.gate.required_targets if target != self.engines.target]:
            notes.append(
                f"No variant can pass on this machine: the recipe's gate.required_targets requires {', '.join(absent)}."
            )
        return list(dict.fromkeys((*notes, *self.notes)))

    def draft_names(self) -> set[str]:
        return {
            profile.speculative.draft
            for engine in self.engines.in_use
            for name in self.served_by(engine)
            for profile in select_profiles(engine.serving(self.recipe), name, self.engines.target, self.scope(name))
            if profile.speculative and profile.speculative.draft
        }


def make_plan(
    source: str,
    recipe: str = DEFAULT_RECIPE,
    quants: Sequence[str] | None = None,
    calibration: str | None = None,
    depth: Depth | None = None,
    low_disk: bool = False,
    base: str | None = None,
    name: str | None = None,
    evals: Sequence[str] | None = None,
    eval_limit: int | None = None,
    tune: bool = False,
) -> Plan:
    request = read_request(source, recipe, quants, calibration, depth, low_disk, base, name, evals, eval_limit, tune)
    return request.on_this_machine()


def read_request(
    source: str,
    recipe: str,
    quants: Sequence[str] | None,
    calibration: str | None,
    depth: Depth | None,
    low_disk: bool,
    base: str | None = None,
    name: str | None = None,
    evals: Sequence[str] | None = None,
    eval_limit: int | None = None,
    tune: bool = False,
) -> Request:
    settings = with_source_options(_apply_options(load_recipe(recipe), quants, calibration, low_disk), base, name)
    settings = settings.model_copy(update={"evals": settings.evals.with_options(evals, eval_limit)})
    problems = Problems()
    are_defaults = not quants and (recipe == DEFAULT_RECIPE or not settings.variants)
    names = tuple(dict.fromkeys(map(canonical_name, settings.variants or load_recipe().variants or ())))
    if tune and not are_defaults:
        names = tuple(dict.fromkeys(map(add_tuning, names)))
    selection = Selection((), are_defaults)
    with problems.collect():
        selection = Selection(names, are_defaults).with_known_names(settings)
    gate = with_canonical_limits(settings.gate).model_copy(update={"depth": depth or settings.gate.depth})
    settings = settings.model_copy(update={"variants": names, "gate": _apply_kld_goals(gate, selection)})
    with problems.collect():
        Selection((*gate.limits_by_variant, *settings.evals.margin_by_variant), are_defaults=False).with_known_names(
            Recipe(llama_cpp=settings.llama_cpp)
        )
    with problems.collect():
        chosen_probes(gate)
    with problems.collect():
        check_repo_kinds(settings.publish)
    check_settings(settings, problems)
    with problems.collect():
        resolved, entries = _inspect_source(source, settings, selection, problems)
    problems.raise_any()
    if model := read_retrieval(resolved):
        if tune:
            raise InputError(
                f"Tuning needs next-token predictions, which {model.title} does not make.", "Leave --tune out."
            )
        settings = retrieval.fit_recipe(settings, model)
        names = (*names, *retrieval.MORE_DEFAULTS) if are_defaults else names
        obstacles = {each: retrieval.find_obstacle(each, model, settings, is_default=are_defaults) for each in names}
        selection = replace(selection, names=names).without(obstacles)
        names = selection.names
    selection = selection.adapted_to(resolved, entries or {})
    if tune:  # only now for the defaults, which are adapted to the source by their usual names
        names = tuple(map(add_tuning, names))
        selection = replace(selection, names=tuple(dict.fromkeys(map(add_tuning, selection.names))))
    settings = settings.model_copy(update={"variants": tuple(dict.fromkeys((*names, *selection.names)))})
    return Request(resolved, settings, selection)


def _inspect_source(
    text: str, recipe: Recipe, selection: Selection, problems: Problems
) -> tuple[Source, Entries | None]:
    try:
        source, is_whole = open_source(text, recipe.source), True
    except MissingShardsError as error:
        problems.add(error)
        source, is_whole = error.source, False
    entries = inspect_source(source, problems, is_whole=is_whole)
    with problems.collect():
        require_context(recipe.benchmark, source.context_tokens, is_headline_fixed=False)
    for format in FORMATS:
        if variants := selection.of(format):
            format.check_source(variants, source, entries, recipe, problems)
    return source, entries


def require_a_destination(plan: Plan, owner: str | None) -> None:
    if plan.recipe.resources.low_disk and owner is None:
        raise InputError(
            "Low-disk mode deletes each variant once it is uploaded, but this release is not being published.",
            "Give --publish OWNER, or leave --low-disk and resources.low_disk out.",
        )


def with_canonical_limits(gate: GateSettings) -> GateSettings:
    limits = {canonical_name(name): value for name, value in gate.limits_by_variant.items()}
    return gate.model_copy(update={"limits_by_variant": limits})


def _apply_kld_goals(gate: GateSettings, selection: Selection) -> GateSettings:
    """Cap the gate's max_kld for each variant that is tuned for a KL divergence goal at that goal."""
    limits = dict(gate.limits_by_variant)
    for name in selection.quants:
        if goal := spec_of(name).kld_goal:
            own = limits.get(name, Limits())
            limits[name] = own.model_copy(update={"max_kld": min(goal, own.max_kld or gate.limits.max_kld or goal)})
    return gate.model_copy(update={"limits_by_variant": limits})


def _apply_options(recipe: Recipe, quants: Sequence[str] | None, calibration: str | None, low_disk: bool) -> Recipe:
    fields = dict(recipe)
    if low_disk:
        fields["resources"] = dict(recipe.resources) | {"low_disk": True}
    if quants:
        fields["variants"] = quants
    if calibration:
        origin = "dataset" if calibration.startswith(DATASET_PREFIX) else "file"
        fields["calibration"] = dict(recipe.calibration) | {"file": None, "dataset": None, origin: calibration}
    try:
        return Recipe.model_validate(fields)
    except ValidationError as error:
        raise InputError("--quant is empty.", "Name a variant, such as Q4_K_M.") from error


def with_source_options(recipe: Recipe, base: str | None, name: str | None = None) -> Recipe:
    """Put --base and --name in the recipe. A folder given by --base is relative to the working directory."""
    if base is not None and not base.strip():
        raise InputError("--base is empty.", "Give a Hub repo as owner/name, or a folder.")
    if name is not None and not is_hub_name(name, parts=(1,)):
        raise InputError(
            f"{name!r} is not a valid model name.",
            "Use up to 96 letters, digits, '-', '_' and '.', with no owner, as in --name support-bot.",
        )
    options = SourceSettings(base=base, name=name).model_dump(exclude_defaults=True, mode="json")
    return recipe.model_copy(update={"source": recipe.source.model_copy(update=options)})
