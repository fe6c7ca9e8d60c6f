"""Packs a quantized model one part at a time, with the steps that ModelOpt's export_hf_checkpoint takes on all of it.

ModelOpt's own streaming and layerwise exporters refuse models whose tensors transformers splits or merges as it loads,
and the layerwise one also refuses tied embeddings.
"""

import json
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from modelopt.torch.export import quant_aware_conversion as names
from modelopt.torch.export import unified_export_hf as steps
from modelopt.torch.export.convert_hf_config import convert_hf_quant_config_format
from modelopt.torch.export.layer_utils import sync_moe_gate_up_amax
from modelopt.torch.export.quant_utils import _get_kv_cache_postprocess_config, get_quant_config, postprocess_state_dict
from modelopt.torch.export.registry import ExportContext
from modelopt.torch.models import hf_model_type
from modelopt.torch.models.step3p5.modeling_ptq import _reconstruct_fused_moe_linear
from modelopt.torch.quantization.nn import TensorQuantizer
from modelopt.torch.quantization.qtensor import NVFP4QTensor
from safetensors.torch import save_file

_KV_CACHE_BOUND = 448
_SLAB_WEIGHTS = 1 << 16
# The midpoints between FP4's values. A tie goes to the even code, which is the lower and the upper one in turn.
_TIES_DOWN, _TIES_UP = (0.25, 1.25, 2.5, 5.0), (0.75, 1.75, 3.5)


def cast_to_fp4(weights: Any) -> Any:
    """Return the same codes as ModelOpt's cast, which is slow on a CPU and makes five copies of the matrix."""
    values = weights.numpy().reshape(-1)
    codes = np.empty(len(values), np.uint8)
    for start in range(0, len(values), _SLAB_WEIGHTS):
        slab, out = values[start : start + _SLAB_WEIGHTS], codes[start : start + _SLAB_WEIGHTS]
        np.multiply((slab < 0).view(np.uint8), 8, out=out)
        sizes = np.abs(slab)
        for is_above in (*(sizes > bound for bound in _TIES_DOWN), *(sizes >= bound for bound in _TIES_UP)):
            out += is_above.view(np.uint8)
    return torch.from_numpy(codes).view(weights.shape)


class LayerExporter:
    """Writes one file for each part. Create it once the model has its quantizers, and before any is calibrated."""

    def __init__(self, model: Any, folder: Path) -> None:
        folder.mkdir()
        self.model, self.folder = model, folder
        self.module_names = {module: name for name, module in model.named_modules()}
        uses = Counter(module for _, module in model.named_modules(remove_duplicate=False))
        self.shared_modules = {module for module, count in uses.items() if count > 1}
        dtype = steps._resolve_export_dtype(model, None)
        self.context = ExportContext(model=model, dtype=dtype, model_type=hf_model_type(model))
        carried = steps.read_unplaced_weights(model, keys_only=True)
        model._modelopt_carried_over_names = sorted({*carried, *steps.off_index_tensor_names(model)})
        self.config = get_quant_config(model)
        self.aliases = set(steps.TiedWeightMap(model).alias_to_canonical)
        self.written_parts: list[str] = []
        self.written_weights: list[str] = []
        if model.device.type == "cpu":
            NVFP4QTensor._cast_fp4 = staticmethod(cast_to_fp4)

    @property
    def declared(self) -> dict[str, Any]:
        return dict(self.config["quantization"])

    def share_scales(self, part: Any, run_once: Callable[[], None]) -> None:
        """Give the same scales to the layers that an engine fuses. `run_once` shows which of them share an input."""
        context = self.context
        steps._prepare_moe_inputs(part, context.dtype, False, context.model_type)
        groups, _ = steps.collect_shared_input_modules(part, run_once)
        for module in (module for group in groups.values() for module in group):
            module.name = self.module_names[module]
        steps._fuse_shared_input_modules(self.model, groups, names=steps.module_name_maps(part))
        sync_moe_gate_up_amax(part, context.model_type)

    def write(self, part: Any) -> None:
        """Pack a part of the model in place, write it, and free its tensors."""
        prefix = self.module_names[part]
        for name, module in part.named_modules(prefix=prefix):
            steps._dispatch_export_handler(name, module, self.context)
        _reconstruct_fused_moe_linear(part)
        self._save(self._finish_scales(part.state_dict(prefix=f"{prefix}.")))
        self.written_parts.append(f"{prefix}.")
        for module in set(part.modules()) - self.shared_modules:
            if isinstance(module, TensorQuantizer):
                module._calibrator = None
            module.to_empty(device="meta", recurse=False)

    def finish(self) -> None:
        """Write the unquantized rest, the weights that transformers did not load, and the quantization config."""
        written = tuple(self.written_parts)
        # ModelOpt splits the stacked experts of an MTP head too.
        for name, module in self.model.named_modules():
            if not f"{name}.".startswith(written):
                steps._dispatch_export_handler(name, module, self.context)
        rest = {name: tensor for name, tensor in self.model.state_dict().items() if not name.startswith(written)}
        self._save(self._finish_scales(rest) | steps.read_unplaced_weights(self.model))
        with suppress(names.QuantConversionUnsupportedError):
            mapper = names.build_reverse_name_mapper(self.model)
            names.revert_quant_config_names(self.config["quantization"], mapper, module_names=self.written_weights)
        (self.folder / "hf_quant_config.json").write_text(json.dumps(self.config, indent=4))
        config = {"quantization_config": convert_hf_quant_config_format(self.config)}
        (self.folder / "config.json").write_text(json.dumps(config))

    def _finish_scales(self, tensors: dict[str, Any]) -> dict[str, Any]:
        own = {name: tensor for name, tensor in tensors.items() if name not in self.aliases}
        return dict(postprocess_state_dict(own, _KV_CACHE_BOUND, _get_kv_cache_postprocess_config(self.declared)))

    def _save(self, tensors: dict[str, Any]) -> None:
        self.written_weights += [name.removesuffix(".weight") for name in tensors if name.endswith(".weight")]
        # Where the source's names cannot be restored, ModelOpt keeps those of transformers.
        with suppress(names.QuantConversionUnsupportedError):
            tensors = names.revert_weight_conversion_quant_aware(self.model, tensors, unmatched_merges=[])
        if tensors:
            path = self.folder / f"part-{len(self.written_parts):05}.safetensors"
            save_file({name: tensor.contiguous().cpu() for name, tensor in tensors.items()}, path)
