"""Usage: load_in_vllm.py RESULT EXPORT..., in the vLLM toolchain. Loads each export with vLLM's own model classes.

No GPU is needed, since only the choice of kernels is replaced. RESULT maps each export to the parameters that its
tensors did not fill, and to the hash of each layer's gate, up and down codes, expert by expert.
"""

import hashlib
import json
import os
import sys
import tempfile
from pathlib import Path
from unittest import mock

os.environ.update(VLLM_TARGET_DEVICE="cpu", VLLM_NO_USAGE_STATS="1", HF_HUB_OFFLINE="1", CUDA_VISIBLE_DEVICES="")
os.environ.update(VLLM_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo")

import torch
from safetensors.torch import load_file
from vllm.config import set_current_vllm_config
from vllm.distributed import destroy_model_parallel, ensure_model_parallel_initialized, init_distributed_environment
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.layers.quantization import modelopt
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.model_executor.models import registry
from vllm.utils.torch_utils import set_default_torch_dtype

UNSET = 0xFF  # NaN in every float type
KV_SCALES = (".q_scale", ".k_scale", ".v_scale", ".prob_scale")  # optional in a checkpoint


def is_weight_only(model, parameter):
    """vLLM gives a W4A16 layer an input scale that it never reads."""
    method = model.get_submodule(parameter.rpartition(".")[0]).quant_method
    return getattr(method, "use_a16", False) or getattr(method, "akey", True) is None


def load(folder, rendezvous):
    options = {"skip_tokenizer_init": True, "language_model_only": True, "max_model_len": 512, "enforce_eager": True}
    config = EngineArgs(model=folder, **options).create_engine_config()
    with set_current_vllm_config(config), set_default_torch_dtype(torch.bfloat16):
        init_distributed_environment(1, 0, f"file://{rendezvous}", 0, "gloo")
        ensure_model_parallel_initialized(1, 1)
        model = initialize_model(config)
        parameters = {name: each.data.reshape(-1).view(torch.uint8) for name, each in model.named_parameters()}
        for data in parameters.values():
            data.fill_(UNSET)
        model.load_weights(item for path in Path(folder).glob("*.safetensors") for item in load_file(path).items())
    destroy_model_parallel()  # a dense model's groups lack the one that experts need
    unfilled, codes = [], {}
    for name, parameter in model.named_parameters():
        if name.endswith(KV_SCALES) or (name.endswith("input_scale") and is_weight_only(model, name)):
            continue
        is_float = parameter.is_floating_point()
        if parameter.float().isnan().any() if is_float else (parameters[name] == UNSET).all():
            unfilled.append(name)
        if name.endswith(("w13_weight", "w2_weight")) and not is_float:
            codes[name] = hashlib.sha256(parameters[name].numpy().tobytes()).hexdigest()
    return {"unfilled": unfilled, "codes": codes}


if __name__ == "__main__":
    backend = (modelopt.NvFp4MoeBackend.EMULATION, None)
    with (
        tempfile.TemporaryDirectory() as scratch,
        mock.patch.object(modelopt, "select_nvfp4_moe_backend", return_value=backend),
        mock.patch.object(modelopt, "select_linear_kernel"),
        mock.patch.object(registry, "_run_in_subprocess", lambda function: function()),
    ):
        results = {folder: load(folder, Path(scratch, "rendezvous")) for folder in sys.argv[2:]}
    Path(sys.argv[1]).write_text(json.dumps(results, indent=1))
