"""Audit rules that need no source: an export's scales, its MTP and vision layers, and its quantization config."""

import fnmatch
import math
import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Literal

import numpy as np

from quantship.formats.modelopt.export import CONFIG, QUANT_CONFIG, SCALES, Declaration, Headers, get_section
from quantship.formats.modelopt.layers import get_fusion_group, get_vllm_fused_name, get_vllm_name
from quantship.formats.tensor_names import experts_of, is_linear, is_tower
from quantship.source.safetensors_file import BLOCK_WEIGHTS, Tensor

_KEY_PROJECTION = re.compile(r"(.*)\.(k_proj|qkv_proj|kv_b_proj|query_key_value)\.weight")
_KV_SCALE = re.compile(r"(.*?)(?:\.(?:[kv]_proj|qkv_proj))?\.([kv]_scale)")
_E4M3_NAN = 0x7F
_NVFP4_KEYS = ("group_size", "kv_cache_quant_algo", "exclude_modules")


@dataclass(frozen=True)
class Fault:
    """One audit problem in one tensor, layer or file. Faults of the same kind become one finding."""

    check: str
    problem: str
    """The start of the finding's message, which goes on to list all subjects with this problem."""
    subject: str
    next_step: str = ""
    severity: Literal["error", "warning"] = "error"


def check_headers(headers: Headers) -> Iterator[Fault]:
    for rule in (_check_scales, _check_fused_scales, _check_kv_scales, _check_mtp_and_vision, check_declaration):
        yield from rule(headers)


def has_weight_scales(headers: Headers, module: str) -> bool:
    """Whether the module has all the valid weight scales that are needed to dequantize it."""
    wanted = (name for name in _list_required_scales(headers, module) if name != "input_scale")
    return not any(_find_scale_problem(headers, module, name) for name in wanted)


def _list_required_scales(headers: Headers, module: str) -> list[str]:
    names = ["weight_scale"]
    if headers.tensors[f"{module}.weight"].dtype == "U8":
        names.append("weight_scale_2")
    if headers.declared.get_scheme(module) not in ("W4A16", None):
        names.append("input_scale")
    return names


def _find_scale_problem(headers: Headers, module: str, name: str) -> str | None:
    weight, scale = headers.tensors[f"{module}.weight"], headers.tensors.get(f"{module}.{name}")
    if scale is None:
        return "Scales that are missing"
    if name == "weight_scale" and weight.dtype == "U8":
        blocks = (weight.shape[0], 2 * weight.shape[1] / BLOCK_WEIGHTS) if len(weight.shape) == 2 else None
        fits = scale.dtype == "F8_E4M3" and scale.shape == blocks
    else:
        fits = math.prod(scale.shape) == 1
    if not fits:
        return "Scales of the wrong shape or type"
    return None if _is_positive(scale) else "Scales that are not finite and positive"


def _is_positive(scale: Tensor) -> bool:
    if scale.dtype == "F8_E4M3":
        codes = scale.stored()
        return bool(codes.size and codes.min() > 0 and codes.max() < _E4M3_NAN)
    values = scale.values()
    return bool(np.isfinite(values).all() and (values > 0).all())


def _check_scales(headers: Headers) -> Iterator[Fault]:
    quantized = headers.quantized
    if not quantized:
        yield Fault("scales", "No layer is quantized, although the config declares a scheme", headers.declared.scheme)
    for module, weight in quantized.items():
        if not (scheme := headers.declared.get_scheme(module)):
            yield Fault("declaration", "Quantized layers that quantized_layers does not list", module)
        elif (weight.dtype == "U8") != scheme.startswith("W4"):
            yield Fault("scales", f"Layers whose type does not match the declared scheme {scheme}", module)
        for name in _list_required_scales(headers, module):
            problem = _find_scale_problem(headers, module, name)
            if problem and name == "input_scale" and experts_of(module):
                yield Fault("experts", "Experts without a calibrated input scale", module, "Calibrate on more text.")
            elif problem:
                yield Fault("scales", problem, f"{module}.{name}")
    for name in headers.tensors:
        module, _, leaf = name.rpartition(".")
        if leaf in SCALES and leaf not in ("k_scale", "v_scale") and module not in quantized:
            yield Fault("scales", "Scales without a quantized weight", name)


def _check_fused_scales(headers: Headers) -> Iterator[Fault]:
    """Check that layers which an engine fuses, such as q/k/v, have the same global scales.

    The engine applies one scale to all parts. FP8 weight scales may differ, because it rescales those weights.
    """
    values: dict[tuple[str, str], set[float]] = defaultdict(set)
    for module in headers.quantized:
        for name in _list_required_scales(headers, module):
            if name != "weight_scale" and not _find_scale_problem(headers, module, name):
                values[get_fusion_group(module), name].add(headers.tensors[f"{module}.{name}"].values().item())
    for (group, name), found in values.items():
        if len(found) > 1:
            yield Fault("fused_scales", "Global scales that differ within one fused layer", f"{group}.{name}")


def find_kv_scales(headers: Headers) -> dict[str, Tensor]:
    """Return the KV cache's scales as ATTENTION.k_scale and ATTENTION.v_scale, however the export names them."""
    return {f"{m[1]}.{m[2]}": t for name, t in headers.tensors.items() if (m := _KV_SCALE.fullmatch(name))}


def list_key_projections(headers: Headers) -> list[str]:
    names = filter(_KEY_PROJECTION.fullmatch, headers.tensors)
    return [name.removesuffix(".weight") for name in names if not is_tower(name, headers.text_config)]


def _check_kv_scales(headers: Headers) -> Iterator[Fault]:
    scales = find_kv_scales(headers)
    if not headers.declared.kv_cache:
        for name in scales:
            yield Fault(
                "kv_scales",
                "KV cache scales that the quantization config does not declare, and that will be ignored",
                name,
                severity="warning",
            )
        return
    wanted = [f"{name.rpartition('.')[0]}.{part}_scale" for name in list_key_projections(headers) for part in "kv"]
    for name in wanted or scales or ["k_scale", "v_scale"]:
        if name not in scales:
            yield Fault(
                "kv_scales", "KV cache scales that the quantization config declares, but that are missing", name
            )
        elif math.prod(scales[name].shape) != 1:
            yield Fault("kv_scales", "KV cache scales that are not scalars", name)
        elif not _is_positive(scales[name]):
            yield Fault("kv_scales", "KV cache scales that are not finite and positive", name)


def _check_mtp_and_vision(headers: Headers) -> Iterator[Fault]:
    for module in headers.quantized:
        if is_tower(module, headers.text_config):
            yield Fault("mtp_and_vision", "MTP or vision layers that are quantized", module)


def check_declaration(headers: Headers) -> Iterator[Fault]:
    for file, declaration in headers.declarations.items():
        for problem in dict.fromkeys(_find_field_problems(file, declaration)):
            yield Fault(
                "declaration", "Quantization config fields that vLLM rejects or misreads", f"{problem} in {file}"
            )
    if len(set(headers.declarations.values())) > 1:
        files = " and ".join(headers.declarations)
        yield Fault("exclude_list", "Files that disagree on the scheme, the KV cache or the exclude list", files)
    yield from _check_exclude_list(headers)
    if headers.declared.layers:
        yield from _check_listed_layers(headers)


def _find_field_problems(file: str, declaration: Declaration) -> Iterator[str]:
    fields = declaration.fields
    config_groups = get_section(fields, "config_groups")
    groups = [get_section(config_groups, name) for name in config_groups]
    if file == CONFIG and not str(fields.get("quant_method")).lower().startswith("modelopt"):
        yield f"quant_method {fields['quant_method']}" if "quant_method" in fields else "no quant_method"
    if "W4A16" not in declaration.scheme and any(group.get("input_activations") is None for group in groups):
        yield f"{declaration.scheme} without input_activations"
    if file == CONFIG and declaration.kv_cache and get_section(fields, "kv_cache_scheme").get("type") != "float":
        yield "a kv_cache_scheme that is not of the type float"
    if declaration.scheme.startswith("W4"):
        parts = (get_section(group, part) for group in groups for part in ("weights", "input_activations"))
        layers = get_section(fields, "quantized_layers")
        sizes = (section.get("group_size") for section in (fields, *parts, *map(partial(get_section, layers), layers)))
        yield from (f"group_size {size}" for size in sizes if size not in (None, BLOCK_WEIGHTS))
        if file == QUANT_CONFIG and not declaration.layers:
            yield from (f"no {key}" for key in _NVFP4_KEYS if key not in fields)


def _check_listed_layers(headers: Headers) -> Iterator[Fault]:
    """vLLM looks each of its layers up in a mixed export's list, and gives all parts of that layer one scheme."""
    declared, schemes = headers.declared, defaultdict[str, set[str | None]](set)
    for module in headers.quantized:
        schemes[experts_of(module) or get_fusion_group(module)].add(scheme := declared.get_scheme(module))
        if scheme and declared.get_scheme(get_vllm_name(module, headers.text_config)) != scheme:
            yield Fault("declaration", "Layers that quantized_layers does not list under vLLM's name for them", module)
    for layer in (layer for layer, found in schemes.items() if len(found) > 1):
        yield Fault("declaration", "Fused layers whose parts have different schemes", layer)


def _check_exclude_list(headers: Headers) -> Iterator[Fault]:
    quantized, entries = headers.quantized, _ExcludeList(headers.declared.excluded)
    layers: dict[str, list[str]] = defaultdict(list)
    for name, tensor in headers.weights.items():
        module = name.removesuffix(".weight")
        if module in quantized or is_linear(name, tensor.shape):
            layers[experts_of(module) or get_fusion_group(module)].append(module)
    for modules in layers.values():
        matches = entries.matches([get_vllm_name(module, headers.text_config) for module in modules])
        for module in modules:
            if module in quantized and (True in matches or entries.wildcards.fullmatch(module)):
                yield Fault("exclude_list", "Layers that are quantized but on the exclude list", module)
            elif module not in quantized and False in matches and _is_taken_as_quantized(headers, module):
                yield Fault("exclude_list", "Layers that are neither quantized nor on the exclude list", module)
    for layer, modules in layers.items():
        if len({module in quantized for module in modules}) > 1:
            yield Fault("exclude_list", "Fused layers that are quantized only in part", layer)


def _is_taken_as_quantized(headers: Headers, module: str) -> bool:
    """Whether vLLM expects a module that is not excluded to be quantized. Experts take their block's first scheme."""
    layers = headers.declared.layers
    if layers and (experts := experts_of(module)):
        return any(name.startswith(experts.removesuffix("experts")) for name in layers)
    return headers.declared.get_scheme(module) is not None


class _ExcludeList:
    """Matches an exclude list as vLLM does: once per vLLM layer, by that layer's (possibly fused) name."""

    def __init__(self, entries: Collection[str]) -> None:
        self.entries = entries
        self.wildcards = re.compile("|".join(map(fnmatch.translate, sorted(entries))))
        self.stems = [entry[:-1] for entry in entries if re.search(r"[^.]\*$", entry)]

    def matches(self, modules: list[str]) -> set[bool]:
        """Return {True} if vLLM excludes the layer made of these modules, and {False} if it does not.

        Return {True, False} if the answer is ambiguous, or if vLLM refuses the list.
        """
        experts = experts_of(modules[0])
        is_joined = not experts and len(modules) > 1
        layer = experts or (get_vllm_fused_name(modules[0]) if is_joined else modules[0])
        if is_joined and layer not in self.entries:
            named = {module in self.entries for module in modules}
            if True in named:
                return named
        # An entry for one expert excludes all experts of its layer.
        if not is_joined and "experts" in layer and any(layer in entry for entry in self.entries):
            return {True}
        if self.wildcards.fullmatch(layer) or any(entry in layer for entry in self.entries):
            return {True}
        # For models whose tensors vLLM renames, it also reads the entry `name*` as `name`.
        return {False, any(stem in layer for stem in self.stems)}
