"""The audit's rules for what an export declares: vLLM accepts it, and reads from it what the tensors are."""

import fnmatch
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from quantship.gate.audit_rules import Fault
from quantship.variant.modelopt.contents import CONFIG, QUANT_CONFIG, Declaration, Headers
from quantship.variant.modelopt.formats import BLOCK_WEIGHTS
from quantship.variant.modelopt.names import experts_of, fusion_of, is_linear, joined_name

_NVFP4_KEYS = ("group_size", "kv_cache_quant_algo", "exclude_modules")


def declaration_faults(headers: Headers) -> Iterator[Fault]:
    for file, declaration in headers.declarations.items():
        for problem in dict.fromkeys(_field_problems(file, declaration)):
            yield Fault("declaration", "Fields that vLLM refuses or misreads", f"{problem} in {file}")
    if len(set(headers.declarations.values())) > 1:
        files = " and ".join(headers.declarations)
        yield Fault("exclude_list", "Files that disagree on the scheme, the KV cache or the exclude list", files)
    yield from _exclude_list(headers)


def _field_problems(file: str, declaration: Declaration) -> Iterator[str]:
    fields = declaration.fields
    groups = [_object(group) for group in _object(fields.get("config_groups")).values()]
    if file == CONFIG and not str(fields.get("quant_method")).lower().startswith("modelopt"):
        yield f"quant_method {fields['quant_method']}" if "quant_method" in fields else "no quant_method"
    if declaration.scheme != "W4A16" and any(group.get("input_activations") is None for group in groups):
        yield f"{declaration.scheme} without input_activations"
    if file == CONFIG and declaration.kv_cache and _object(fields.get("kv_cache_scheme")).get("type") != "float":
        yield "a kv_cache_scheme that is not of the type float"
    if declaration.scheme.startswith("W4"):
        parts = (_object(group.get(part)) for group in groups for part in ("weights", "input_activations"))
        sizes = (section.get("group_size") for section in (fields, *parts))
        yield from (f"group_size {size}" for size in sizes if size not in (None, BLOCK_WEIGHTS))
        yield from (f"no {key}" for key in _NVFP4_KEYS if file == QUANT_CONFIG and key not in fields)


def _object(value: object) -> Mapping[str, Any]:
    return value if isinstance(value, dict) else {}


def _exclude_list(headers: Headers) -> Iterator[Fault]:
    quantized, entries = headers.quantized, _Entries(headers.declared.excluded)
    layers: dict[str, list[str]] = defaultdict(list)
    for name, tensor in headers.weights.items():
        module = name.removesuffix(".weight")
        if module in quantized or is_linear(name, tensor.shape):
            layers[experts_of(module) or fusion_of(module)].append(module)
    for modules in layers.values():
        readings = entries.readings(modules)
        for module in modules:
            if module in quantized and (True in readings or entries.wildcards.fullmatch(module)):
                yield Fault("exclude_list", "Layers that are quantized, and on the exclude list", module)
            elif module not in quantized and False in readings:
                yield Fault("exclude_list", "Layers that are neither quantized nor on the exclude list", module)
    for layer, modules in layers.items():
        if len({module in quantized for module in modules}) > 1:
            yield Fault("exclude_list", "Fused layers that are quantized only in part", layer)


class _Entries:
    """An exclude list, asked as vLLM asks it: once for each of its own layers, by that layer's name."""

    def __init__(self, entries: Collection[str]) -> None:
        self.entries = entries
        self.wildcards = re.compile("|".join(map(fnmatch.translate, sorted(entries))))
        self.stems = [entry[:-1] for entry in entries if re.search(r"[^.]\*$", entry)]

    def readings(self, modules: list[str]) -> set[bool]:
        """Whether the layer that these modules make up is excluded. Both, where that is open or vLLM refuses."""
        experts = experts_of(modules[0])
        is_joined = not experts and len(modules) > 1
        layer = experts or (joined_name(modules[0]) if is_joined else modules[0])
        if is_joined and layer not in self.entries:
            named = {module in self.entries for module in modules}
            if True in named:
                return named
        # An entry for one expert stands for all of its layer.
        if not is_joined and "experts" in layer and any(layer in entry for entry in self.entries):
            return {True}
        if self.wildcards.fullmatch(layer) or any(entry in layer for entry in self.entries):
            return {True}
        # For the models whose tensors it renames, vLLM also takes `name*` as `name`.
        return {False, any(stem in layer for stem in self.stems)}
