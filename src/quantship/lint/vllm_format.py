"""The commands that a recipe in vLLM's format can give: variants x hardware x strategies x features.

Its site adds each strategy's own flags, such as the parallel sizes. Those are not the recipe's, and are left out.
"""

import itertools
import re
import shlex
from collections.abc import Iterator, Sequence
from contextlib import suppress

from quantship.lint.combination import Combination, Excuse, Option, Variable
from quantship.lint.node import Node
from quantship.profile.options import split_options
from quantship.profile.vllm_hardware import HARDWARE, HARDWARE_KEYS, Hardware
from quantship.toolchains.vllm import release_of

_OFF, _ON = "off", "on"
_ROLES = ("prefill", "decode")
_BLACKWELL_PRECISIONS = ("nvfp4", "fp4")
_FROM_THE_STRATEGY = ("--data-parallel-size", "--tensor-parallel-size", "--pipeline-parallel-size")
_ALL_SUBSETS_UP_TO = 8
_PLUGIN = re.compile(r"plugin|\bvllm[-_](?!project|omni|router|openai)\w", re.IGNORECASE)
_PLACEHOLDER = re.compile(r"\$[{(A-Za-z_]")
_WORD_LISTS = ("base_args", "args", "extra_args", "vllm_args")
_VARIABLES = ("base_env", "env", "extra_env")

Layer = tuple[list[Option], dict[str, Variable]]


def is_vllm_format(data: object) -> bool:
    recipe = Node(data)
    return bool(recipe.first("meta", "compatible_strategies", "guide") or recipe["model"]["model_id"])


def is_omni(recipe: Node) -> bool:
    has_flag = "--omni" in recipe["model"]["base_args"].texts
    return has_flag or bool(recipe["omni"]) or "omni" in recipe["meta"]["tasks"].texts


def hardware_mentions(recipe: Node) -> Iterator[tuple[Node, str]]:
    for node in recipe.descendants():
        if node.name in ("hardware", "hardware_overrides", "hardware_opt_in_features") and isinstance(node.value, dict):
            yield from ((child, child.name) for child in node.children)
        elif node.name == "supported_hardware":
            yield from ((child, child.text) for child in node.children)
        elif node.key[0] == "strategy_hardware" and len(node.key) == 3:
            yield node, node.name


def later_release(recipe: Node, variant: Node, version: str) -> Node | None:
    """The `min_vllm_version` that holds for the variant, if `version` does not reach it."""
    needed = variant["min_vllm_version"] or recipe["model"]["min_vllm_version"]
    return needed if needed.text and not () < release_of(needed.text) <= release_of(version) else None


def combinations(recipe: Node, version: str) -> Iterator[Combination]:
    machines, layers = _machines(recipe), _Layers()
    for variant in recipe["variants"].children or [recipe["variants"]["default"]]:
        for hardware in (each for each in machines if _runs_on(recipe, variant, each)):
            excuse = _excuse(recipe, variant, hardware, version)
            for choices, parts in _deployments(recipe, variant, hardware):
                states = _feature_states(recipe, variant, hardware, choices.get("strategy", ""))
                for features in _feature_sets(states):
                    chosen = [states[name][state] for name, state in features.items()]
                    options, env = layers.merge([*parts, *itertools.chain(*chosen)])
                    names = {"variant": variant.name, "hardware": hardware.name, **choices}
                    names |= {f"feature {name}": state for name, state in features.items()}
                    yield Combination(names, options, env, excuse, _FROM_THE_STRATEGY)


def _machines(recipe: Node) -> list[Hardware]:
    """The common ones, those that are named, and one of each family that is named only as a whole."""
    named = dict.fromkeys(name for _, name in hardware_mentions(recipe))
    machines = [hardware for hardware in HARDWARE if hardware.is_common or hardware.name in named]
    for name in named:
        if name != "default" and not any(name in hardware.keys for hardware in machines):
            machines.append(
                next(each for each in HARDWARE if name in each.keys) if name in HARDWARE_KEYS else Hardware(name)
            )
    return machines


def _runs_on(recipe: Node, variant: Node, hardware: Hardware) -> bool:
    listed = variant["supported_hardware"].texts
    if _rules_out(recipe["meta"], hardware) or (listed and hardware.name not in listed):
        return False
    needs = variant["precision_hardware"].texts
    if not variant["precision_hardware"] and variant["precision"].text in _BLACKWELL_PRECISIONS:
        needs = ["blackwell"]
    # A machine that the variant speaks of is checked, whatever the site makes of its precision.
    is_spoken_of = bool(listed or variant["hardware_overrides"].first(*hardware.keys))
    return is_spoken_of or not hardware.brand or all(need.lower() in hardware.keys for need in needs)


def _rules_out(part: Node, hardware: Hardware) -> bool:
    return part["hardware"].first(*hardware.keys).text == "unsupported"


def _excuse(recipe: Node, variant: Node, hardware: Hardware, version: str) -> Excuse | None:
    if is_omni(recipe):
        return Excuse("info", "It may be vllm-omni's, which is not asked.")
    if hardware.needs_plugin:
        return Excuse("info", "It may come from that hardware's plugin, which is not asked.")
    if needed := later_release(recipe, variant, version):
        return Excuse("warning", f"It may be new in vLLM {needed.text}, which the recipe asks for.")
    if (variant["nightly_required"] or recipe["model"]["nightly_required"]).text == "true":
        return Excuse("warning", "It may be known to the nightly build that the recipe asks for.")
    if any(_PLUGIN.search(dependency["command"].text) for dependency in recipe["dependencies"].children):
        return Excuse("warning", "It may come from a plugin that the recipe installs.")
    parts = (variant["hardware_overrides"][hardware.name], variant, recipe["model"])
    images = (part["docker_image"].text or part["docker_image"][hardware.brand].text for part in parts)
    if (image := next(filter(None, images), "")) and not re.search(r"(^|/)vllm/vllm-", image):
        return Excuse("warning", f"It may be known to the vLLM in {image}, which is not asked.")
    return None


def _deployments(recipe: Node, variant: Node, hardware: Hardware) -> Iterator[tuple[dict[str, str], list[Node]]]:
    """Each way to deploy, with the parts that come before the features, in their order."""
    family = (hardware.generation, hardware.brand, "default")
    by_recipe, by_variant = recipe["hardware_overrides"], variant["hardware_overrides"]
    head = [recipe["model"], variant, by_variant[hardware.name]]
    usual = [by_recipe.first(*family), by_recipe[hardware.name], by_variant.first(*family)]
    if is_omni(recipe):
        for task in recipe["omni"]["tasks"].children or [recipe["omni"]["tasks"]]:
            name = task.text or task.first("key", "id").text
            yield {"task": name}, [*head[:2], task, task["hardware_overrides"][hardware.name], *usual, head[2]]
        return
    gates = recipe["strategy_hardware"]
    compatible = recipe["compatible_strategies"].texts or ["single_node_tp"]
    for strategy in dict.fromkeys([*compatible, *gates.names]):
        gate = gates[strategy].first(*hardware.keys, "default")
        if gate.text == "unsupported" or not (gate or strategy in compatible):
            continue
        override = recipe["strategy_overrides"][strategy]
        # A strategy's override for a family takes the place of the recipe's and the variant's.
        own = override["hardware_overrides"].first(*family)
        tail = [*([own] if own else usual), override["hardware_overrides"][hardware.name]]
        if strategy != "pd_cluster":
            yield {"strategy": strategy}, [*head, override, *tail]
            continue
        shared = Node({"env": override["env"].value}, override.key)
        for role in map(override.__getitem__, _ROLES):
            parts = [*head, shared, role, *tail, role["hardware_overrides"][hardware.name]]
            yield {"strategy": strategy, "role": role.name}, parts


def _feature_states(recipe: Node, variant: Node, hardware: Hardware, strategy: str) -> dict[str, dict[str, list[Node]]]:
    """For each feature, what it can be set to here, and the parts that this adds."""
    states: dict[str, dict[str, list[Node]]] = {}
    for feature in recipe["features"].children:
        states[feature.name] = {_OFF: []}
        strategies = feature["strategies"].texts
        if _rules_out(feature, hardware) or (strategies and strategy not in strategies):
            continue
        for name, mode in {mode.name: mode for mode in feature["modes"].children}.items() or [(_ON, feature)]:
            if variant.name in (mode["variants"].texts or [variant.name]) and not _rules_out(mode, hardware):
                # Unlike everywhere else, these take the place of what they override.
                override = mode["hardware_overrides"].first(*hardware.keys, "default")
                sources = {field: override if override[field] else mode for field in ("args", "env")}
                states[feature.name][name] = [Node({f: part[f].value}, part.key) for f, part in sources.items()]
    return states


def _feature_sets(states: dict[str, dict[str, list[Node]]]) -> Iterator[dict[str, str]]:
    """Every subset; of very many features, those with two at most on or one at most off."""
    offered = [name for name in states if len(states[name]) > 1]
    count = len(offered)
    sizes = range(count + 1) if count <= _ALL_SUBSETS_UP_TO else (0, 1, 2, count - 1, count)
    for subset in (subset for size in sizes for subset in itertools.combinations(offered, size)):
        for chosen in itertools.product(*([state for state in states[name] if state != _OFF] for name in subset)):
            yield dict.fromkeys(states, _OFF) | dict(zip(subset, chosen, strict=True))


class _Layers:
    """Reads each part once: thousands of combinations share a few dozen."""

    def __init__(self) -> None:
        self._read: dict[object, Layer] = {}

    def merge(self, parts: Sequence[Node]) -> tuple[tuple[Option, ...], dict[str, Variable]]:
        """Of a flag that is given twice, the site keeps the last."""
        options: dict[str, Option] = {}
        env: dict[str, Variable] = {}
        for part in filter(None, parts):
            identity = (part.key, tuple(part.value) if isinstance(part.value, dict) else ())
            if identity not in self._read:
                self._read[identity] = _layer(part)
            for option in self._read[identity][0]:
                options.pop(option.words[0], None)
                options[option.words[0]] = option
            env |= self._read[identity][1]
        return tuple(options.values()), env


def _layer(part: Node) -> Layer:
    options = [
        Option(words, part[field].key, has_placeholder=any(map(_PLACEHOLDER.search, words)))
        for field in _WORD_LISTS
        for words in split_options(word for text in part[field].texts for word in _shell_words(text))
    ]
    variables = (variable for field in _VARIABLES for variable in part[field].children)
    return options, {
        each.name: Variable(each.text, each.key, bool(_PLACEHOLDER.search(each.text))) for each in variables
    }


def _shell_words(text: str) -> list[str]:
    """The site prints a flag without quotes, so a shell splits one that has its value beside it."""
    with suppress(ValueError):
        if re.match(r"--?[\w.+-]+\s", text):
            return shlex.split(text)
    return [text]
