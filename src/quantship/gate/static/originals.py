"""Holds our own conversion's weights against the checkpoint's, without knowing which name became which.

A conversion keeps most tensors' values, in their order or in another, so fingerprints pair them. It also treats all
layers alike: a tensor without a partner is a fault where the same tensor of the other layers has one.
"""

import re
from collections import defaultdict
from collections.abc import Iterator

from quantship.errors import BadArtifactError
from quantship.gate.report import Blame, Finding, NotRun
from quantship.gate.static.hyperparameters import main_layers
from quantship.gate.static.scan import Scan, Scans, scan_checkpoint
from quantship.gate.static.weights import CHECK, Oddity, judge_alone, oddities
from quantship.gate.static.wording import grouped
from quantship.source.checkpoint import Checkpoint
from quantship.source.tensors import mask_suffixes
from quantship.store.store import Store
from quantship.toolchains.llama_cpp import LlamaCpp
from quantship.variant.gguf.artifact import Gguf, layer_and_role
from quantship.variant.modelopt.tensors import read_tensors

_ALIKE_SHARE = 0.8
_IN_ORDER, _IN_ANY_ORDER, _ELSEWHERE, _NOWHERE = range(4)
_NEXT_STEPS: dict[Blame, str] = {
    "source": "The source's own tensors have that.",
    "conversion": "The source's tensors do not. Name another llama.cpp in the recipe's llama_cpp section.",
}


def against_originals(
    store: Store, llama: LlamaCpp, gguf: Gguf, scans: Scans, checkpoint: Checkpoint
) -> Iterator[Finding | NotRun]:
    originals = _scan_originals(store, llama, checkpoint)
    if not originals:
        yield from judge_alone(gguf, scans)
        yield NotRun(check=CHECK, reason="Only a source in plain safetensors can be compared with its conversion.")
        return
    matches, reported = _matches(scans, originals), set()
    for oddity, evidence in oddities(gguf, scans).items():
        subjects: dict[Blame, list[str]] = {"source": [], "conversion": []}
        for name, text in evidence.items():
            is_inherited = matches[name] < _NOWHERE or _some_original_has(oddity, scans[name], originals)
            subjects["source" if is_inherited else "conversion"].append(f"{name} ({text})")
            reported.add(name)
        for blame, names in subjects.items():
            is_error = oddity is Oddity.NOT_FINITE or (blame == "conversion" and oddity is not Oddity.DEAD_ROWS)
            yield from grouped(
                CHECK, oddity.value, names, _NEXT_STEPS[blame], "error" if is_error else "warning", blame
            )
    strays = [name for name in _strays(gguf, matches) if name not in reported]
    problem = "Tensors that are not the source's, though the same tensor of the other layers is"
    yield from grouped(CHECK, problem, strays, blame="conversion")
    unpaired = {name for name, match in matches.items() if match == _NOWHERE} - reported - set(strays)
    changed = {layer_and_role(name)[1] for name in unpaired}
    problem = "Tensors whose values the converter computes or splits, which only the logits can vouch for"
    yield from grouped(CHECK, problem, sorted(changed), severity="info")


def _scan_originals(store: Store, llama: LlamaCpp, checkpoint: Checkpoint) -> Scans | None:
    names = [name for name in checkpoint.for_gguf.sha256 if name in checkpoint.source.weights]
    try:
        tensors = read_tensors(checkpoint.path(name) for name in names)
    except BadArtifactError:
        return None
    masks = mask_suffixes(checkpoint.source)
    return scan_checkpoint(store, llama, checkpoint, {n: t for n, t in tensors.items() if not n.endswith(masks)})


def _matches(scans: Scans, originals: Scans) -> dict[str, int]:
    """For each tensor, how closely the source has its values, and whether in the same layer."""
    stacks: dict[str, int] = defaultdict(int)
    ordered = set()
    layers: dict[int, set[int | None]] = defaultdict(set)
    for name, scan in originals.items():
        if scan.fingerprint:
            ordered.add((scan.fingerprint, _layer_of(name)))
            layers[scan.fingerprint.in_any_order].add(_layer_of(name))
            stacks[re.sub(r"(?<=experts)\.\d+(?=\.)", "", name)] += scan.fingerprint.in_any_order
    for name, total in stacks.items():
        layers[total].add(_layer_of(name))
    matches = dict.fromkeys(scans, _NOWHERE)
    for name, scan in scans.items():
        if scan.fingerprint and (found := layers.get(scan.fingerprint.in_any_order)):
            layer = layer_and_role(name)[0]
            is_in_order = (scan.fingerprint, layer) in ordered
            matches[name] = _IN_ORDER if is_in_order else _IN_ANY_ORDER if layer in found else _ELSEWHERE
    return matches


def _layer_of(name: str) -> int | None:
    return int(match[1]) if (match := re.search(r"(?:^|\.)([0-9]+)\.", name)) else None


def _strays(gguf: Gguf, matches: dict[str, int]) -> Iterator[str]:
    roles: dict[str, list[str]] = defaultdict(list)
    layers = main_layers(gguf)
    for name in matches:
        layer, role = layer_and_role(name)
        if layer is not None and layer < layers:
            roles[role].append(name)
    for names in roles.values():
        for closeness in (_IN_ORDER, _IN_ANY_ORDER):
            further = [name for name in names if matches[name] > closeness]
            if len(names) - len(further) >= _ALIKE_SHARE * len(names):
                yield from further
                break


def _some_original_has(oddity: Oddity, scan: Scan, originals: Scans) -> bool:
    """For a tensor without a partner, which may be a part of any of them."""
    if oddity is Oddity.NOT_FINITE:
        return any(original.not_finite for original in originals.values())
    if oddity is Oddity.HUGE:
        return any(original.largest >= scan.largest / 2 for original in originals.values())
    return any(original.zeros.weights >= scan.zeros.stretch > 0 for original in originals.values())
