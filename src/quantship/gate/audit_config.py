"""The audit's rules for the hyperparameters of anyone's export, by value: transformers rewrites a config."""

import json
import math
from collections.abc import Iterator, Mapping
from typing import Any

from quantship.gate.audit_rules import Fault

Config = Mapping[str, Any]
HYPERPARAMETERS = "hyperparameters"
_NEXT_STEP = "Put the source's values back into config.json."
# They say how it was saved, or are judged where they count: the tensors, and the stop tokens.
_PASSED_OVER = {
    *("architectures", "auto_map", "dtype", "torch_dtype", "quantization_config", "transformers_version", "use_cache"),
    *("bos_token_id", "eos_token_id", "pad_token_id", "attn_implementation", "name_or_path"),
}
# Names that transformers has changed over time.
_RENAMED = ("model_type", "hidden_act", "hidden_activation")


def written_differences(ours: Config, theirs: Config) -> Iterator[Fault]:
    """What is wrong whatever transformers' defaults are. It writes out some keys, and drops or respells others."""
    found, wanted = _flat(ours), _flat(theirs)
    for key in sorted(found.keys() & wanted.keys()):
        is_plain = all(isinstance(config[key], int | float | str) for config in (found, wanted))
        if is_plain and not key.endswith(_RENAMED) and not _same(found[key], wanted[key]):
            yield _difference(key, found, wanted)
    # An engine would fall back on 10,000, and on no scaling.
    for key in sorted(wanted.keys() - found.keys()):
        leaf = key.rpartition(".")[2]
        if leaf in ("rope_theta", "rope_type") and not any(other.endswith(leaf) for other in found):
            yield _difference(key, found, wanted)


def resolved_differences(ours: Config, theirs: Config) -> Iterator[Fault]:
    """For configs that transformers has filled in. A key that only one has is none that it knows."""
    found, wanted = _flat(ours), _flat(theirs)
    for key in sorted(found.keys() | wanted.keys()):
        if not _same(found.get(key), wanted.get(key)):
            is_known = ("rope." in key) or (key in found and key in wanted)
            only = Fault(HYPERPARAMETERS, "Keys that only it or only the source has", key, severity="warning")
            yield _difference(key, found, wanted) if is_known else only


def _difference(key: str, found: Config, wanted: Config) -> Fault:
    ours, theirs = (json.dumps(config[key])[:60] if key in config else "unset" for config in (found, wanted))
    subject = f"{key.replace('rope.rope_', 'rope_')} ({ours}, and {theirs} in the source)"
    return Fault(HYPERPARAMETERS, "Hyperparameters that differ from the source's", subject, _NEXT_STEP)


def _same(ours: object, theirs: object) -> bool:
    if isinstance(ours, int | float) and isinstance(theirs, int | float):
        return math.isclose(ours, theirs, rel_tol=1e-9)
    return ours == theirs


def _flat(config: Config, prefix: str = "") -> dict[str, Any]:
    """By dotted keys, with all three places for RoPE's settings as `rope`."""
    rope = {name: config[name] for name in ("rope_theta",) if config.get(name) is not None}
    for section in map(config.get, ("rope_parameters", "rope_scaling")):
        if isinstance(section, dict):
            rope |= {"rope_type" if name == "type" else name: value for name, value in section.items()}
    rest = {key: value for key, value in config.items() if key not in ("rope_theta", "rope_parameters", "rope_scaling")}
    flat = dict(_leaves(rope, f"{prefix}rope."))
    for key, value in rest.items():
        if key not in _PASSED_OVER and not key.startswith("_"):
            flat |= _flat(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value}
    return flat


def _leaves(section: Config, prefix: str) -> Iterator[tuple[str, Any]]:
    for key, value in section.items():
        if isinstance(value, dict):
            yield from _leaves(value, f"{prefix}{key}.")
        elif value is not None and (key, value) != ("rope_type", "default"):
            yield f"{prefix}{key}", value
