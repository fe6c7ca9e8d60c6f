"""Estimates a release's peak disk use when nothing is cached, by simulating its steps.

The release folders come last. They hold copies of stored files, which take no disk where they are reflinks.
"""

import os
from collections.abc import Sequence

from quantship.api.estimates import Forecast, count_parameters
from quantship.core.files import home_folder, supports_reflinks
from quantship.pipeline.estimate.base import estimate_base_bytes
from quantship.pipeline.plan import Plan
from quantship.recipe.variants import BASELINE
from quantship.registry import BASELINE_FORMAT, FORMATS, format_of, spec_of
from quantship.source.source import Source
from quantship.source.tensors import guess_shapes_from_file_size

# Each is (bytes per release, bytes per variant).
_PREFECT_BYTES = (5_000_000, 200_000)
_MLFLOW_BYTES = (1_500_000, 150_000)
_EVIDENCE_BYTES = (1_000_000, 400_000)  # text, logs, transcripts, plots and the report


def count_download_bytes(sources: Sequence[Source]) -> int:
    given = {each.pinned: each.as_given for source in sources for each in source.with_merged_bases()}
    return sum(sum(source.files.values()) for source in given.values() if not source.is_local)


def count_rewritten_bytes(source: Source) -> int:
    """Count the copies of the weights that are written first: unpickled, merged, or with renamed tensors."""
    before = count_rewritten_bytes(source.merge.into) if source.merge else 0
    copies = bool(source.merge or source.is_pickled) + any(mend.tensors for mend in source.mends)
    return before + copies * source.weight_bytes


def list_built_files(plan: Plan, variant: str) -> Sequence[str]:
    """List the files that are made for a variant, in order. A proxy is made only if an engine will serve it."""
    format = format_of(variant)
    files = spec_of(variant).related_files
    if format.proxy_format and plan.engines.loading(format.proxy_format):
        return files
    return files[: files.index(variant) + 1]


def estimate_peak_bytes(plan: Plan, forecast: Forecast, drafts: Sequence[Source], others: Sequence[Source]) -> int:
    """`others` are the models that are downloaded beside the source and the drafts."""
    source, sizes = plan.source, forecast.sizes
    used = count_download_bytes([source, *drafts, *others]) + _estimate_records_bytes(plan)
    used += count_rewritten_bytes(source)
    peak = used
    if plan.engines.need_conversion:
        cost = BASELINE_FORMAT.estimate_cost(BASELINE, forecast)
        peak = used + sizes[BASELINE] + cost.peak_bytes
        used += sizes[BASELINE] + cost.kept_bytes + sum(map(_estimate_converted_bytes, drafts))
        if plan.recipe.gate.reference != BASELINE:
            used += sizes[plan.recipe.gate.reference]
    used += estimate_base_bytes(plan, forecast)
    used += sum(format.estimate_shared_cost(plan.variants.of(format), forecast).kept_bytes for format in FORMATS)

    files: dict[str, int] = {}
    pending = set(plan.variants.quants)
    for variant in sorted(plan.variants.quants, key=lambda name: format_of(name) is not BASELINE_FORMAT):
        format = format_of(variant)
        for file in list_built_files(plan, variant):
            if file not in files:
                files[file] = sizes[file]
                peak = max(peak, used + sum(files.values()) + format.estimate_cost(file, forecast).peak_bytes)
        files[variant] += format.estimate_cost(variant, forecast).kept_bytes
        peak = max(peak, used + sum(files.values()))
        pending.remove(variant)
        if forecast.low_disk and not plan.is_needed_to_the_end(variant):
            used += BASELINE_FORMAT.estimate_header_bytes(source)
            related = spec_of(variant).related_files
            if pending.isdisjoint(related):
                files = {file: size for file, size in files.items() if file not in related}
    return max(peak, used + sum(files.values()) + _estimate_release_folder_bytes(plan, forecast))


def _estimate_converted_bytes(draft: Source) -> int:
    return 2 * count_parameters(guess_shapes_from_file_size(draft)) + BASELINE_FORMAT.estimate_header_bytes(draft)


def _estimate_release_folder_bytes(plan: Plan, forecast: Forecast) -> int:
    if not plan.elsewhere and supports_reflinks(home_folder()):
        return 0
    names = plan.variants.names
    total = sum(forecast.sizes[name] for name in names if not forecast.low_disk or plan.is_needed_to_the_end(name))
    artifact_types = {format_of(name).artifact_type for name in names}
    for format in FORMATS:
        if format.artifact_type in artifact_types:
            total += format.estimate_shared_cost(plan.variants.of(format), forecast).released_bytes
    return total


def _estimate_records_bytes(plan: Plan) -> int:
    servers = {"PREFECT_API_URL": _PREFECT_BYTES, "MLFLOW_TRACKING_URI": _MLFLOW_BYTES}
    embedded = (size for variable, size in servers.items() if plan.elsewhere or not os.environ.get(variable))
    records = [_EVIDENCE_BYTES, *embedded]
    return sum(fixed + per_variant * (1 + len(plan.variants.quants)) for fixed, per_variant in records)
