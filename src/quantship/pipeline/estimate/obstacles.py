"""Adapts a plan to the servers that would not start on its machine, so that no release finds that out late."""

from collections.abc import Sequence
from dataclasses import replace

from quantship.api.engines import Engine
from quantship.core.errors import QuantshipError, UnsupportedError
from quantship.pipeline.estimate.servers import PlannedServer
from quantship.pipeline.plan import Plan
from quantship.recipe.variants import BASELINE
from quantship.registry import engine_named, format_of


def avoid_obstacles(plan: Plan, servers: Sequence[PlannedServer], *, may_skip: bool) -> Plan | None:
    """Return a plan without one engine, its baseline or some variants. None if every required server would start.

    Raises if the baseline, or a variant that was asked for by name, cannot be served.
    """
    for engine in plan.engines.in_use:
        own = (server for server in reversed(servers) if server.engine == engine.name and server.is_required)
        blocked = {each.variant: error for each in own if (error := _find_obstacle(plan, each))}
        if blocked and (adapted := _fall_back_on_proxy(plan, engine, blocked)):
            return adapted
        if BASELINE in blocked:
            raise blocked[BASELINE]
        if blocked and may_skip:
            return plan.without(blocked)
    return None


def select_started(plan: Plan, servers: Sequence[PlannedServer]) -> tuple[list[PlannedServer], list[str]]:
    """Return the servers that will start, and the warnings about them and about the others."""
    unserved = {each.engine for each in servers if each.is_required and _is_left_unserved(plan, each)}
    warnings = [
        f"The {BASELINE} baseline exceeds the machine's memory, so {engine_named(name).title} will not serve it. "
        "Its logits are computed from the file on disk, and the checks of its answers are not run."
        for name in sorted(unserved)
    ]
    started, described = [], set()
    for server in servers:
        key = server.variant, server.engine
        if server.variant == BASELINE and server.engine in unserved:
            continue
        if error := server.command.obstacle:
            title = engine_named(server.engine).title
            warnings.append(f"{title} cannot serve {server.variant} with the profile {server.profile}. {error.cause}")
            continue
        started.append(server)
        if key not in described:  # a variant's other servers would repeat it with other figures
            warnings += server.command.warnings
        described.add(key)
    return started, list(dict.fromkeys(warnings))


def _is_left_unserved(plan: Plan, server: PlannedServer) -> bool:
    return server.variant == BASELINE and server.command.exceeds_memory and BASELINE not in plan.variants.names


def _find_obstacle(plan: Plan, server: PlannedServer) -> QuantshipError | None:
    if _is_left_unserved(plan, server):
        return None
    if server.variant == BASELINE and server.command.exceeds_memory:
        return UnsupportedError(
            f"{BASELINE} exceeds the machine's memory, so it cannot be tested and released here.",
            f"Leave {BASELINE} out of the variants, or use a machine with more memory.",
        )
    return server.command.obstacle


def _fall_back_on_proxy(plan: Plan, engine: Engine, blocked: dict[str, QuantshipError]) -> Plan | None:
    """Do without an engine that can serve none of its variants, or without its baseline."""
    variants = [name for name in plan.served_by(engine) if name != BASELINE]
    formats = list(map(format_of, variants))
    if not (formats and all(format.proxy_format for format in formats)):
        return None
    if all(name in blocked for name in variants) and not engine.is_required(plan.recipe):
        engines = plan.engines.without(engine, formats)
        others = " and ".join(each.title for each in engines.in_use)
        cause, names = blocked[variants[0]].cause, " and ".join(variants)
        note = f"{engine.title} will not run, so {names} can be tested only in {others}, and stays private. {cause}"
    elif BASELINE in blocked:
        engines = plan.engines.without(engine, formats, only_as_baseline=True)
        note = f"{engine.title} will not serve the {BASELINE} baseline. {blocked[BASELINE].cause}"
    else:
        return None
    return replace(plan, engines=engines, notes=(*plan.notes, note))
