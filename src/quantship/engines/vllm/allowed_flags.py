"""The vLLM settings that `quantship serve` accepts from a manifest that was written elsewhere."""

from collections.abc import Mapping

from quantship.api.allow_list import (
    BOOLEAN,
    NAME,
    NUMBER,
    SCALAR,
    SIZE,
    AllowList,
    Rule,
    add_negations,
    apply_to_each,
)

_METHODS = r"ngram|ngram_gpu|suffix|(\w+_)?mtp"
_SPECULATION: Mapping[str, Rule] = {
    **dict.fromkeys(("prompt_lookup_min", "prompt_lookup_max", "max_model_len"), NUMBER),
    **dict.fromkeys(("attention_backend", "moe_backend", "enforce_eager", "disable_padded_drafter_batch"), NAME),
}
_COMPILATION: Mapping[str, Rule] = {
    **dict.fromkeys(("mode", "cudagraph_mode", "use_inductor_graph_partition"), NAME),
    **dict.fromkeys(("cudagraph_capture_sizes", "max_cudagraph_capture_size"), NUMBER),
    "custom_ops": r"[+-]?[A-Za-z]\w*",
    "pass_config": {"*": SCALAR},
}


ALLOW_LIST = AllowList(
    switches={
        *add_negations(
            "--enforce-eager --enable-prefix-caching --enable-chunked-prefill --async-scheduling "
            "--enable-auto-tool-choice --enable-expert-parallel --language-model-only --disable-sliding-window "
            "--enable-mamba-cache-stochastic-rounding --enable-flashinfer-autotune --disable-custom-all-reduce "
            "--disable-hybrid-kv-cache-manager --disable-chunked-mm-input"
        ),
        *("-ep", "-O0", "-O1", "-O2", "-O3"),
    },
    flags={
        **apply_to_each("--max-model-len --max-num-batched-tokens --kv-cache-memory-bytes", SIZE),
        **apply_to_each(
            "--max-num-seqs --gpu-memory-utilization --block-size --seed --cpu-offload-gb --max-logprobs "
            "--tensor-parallel-size -tp --pipeline-parallel-size -pp --data-parallel-size -dp "
            "--max-cudagraph-capture-size --mamba-cache-philox-rounds --mm-processor-cache-gb",
            NUMBER,
        ),
        **apply_to_each(
            "--dtype --kv-cache-dtype --quantization -q --tool-call-parser --reasoning-parser --attention-backend "
            "--moe-backend --linear-backend --mamba-backend --mamba-cache-dtype --mamba-ssm-cache-dtype "
            "--mamba-ssu-algorithm --mm-encoder-tp-mode --chat-template-content-format",
            NAME,
        ),
        "--generation-config": "auto|vllm",
        **apply_to_each(
            "--default-chat-template-kwargs --override-generation-config --limit-mm-per-prompt", {"*": SCALAR}
        ),
        **apply_to_each("--compilation-config -cc", _COMPILATION),
        **apply_to_each(
            "--speculative-config -sc",
            {"method": _METHODS, "num_speculative_tokens": NUMBER, **_SPECULATION},
        ),
    },
    variables={
        **apply_to_each(
            "VLLM_USE_FLASHINFER_SAMPLER VLLM_USE_DEEP_GEMM "
            "VLLM_BLOCKSCALE_FP8_GEMM_FLASHINFER VLLM_ALLOW_LONG_MAX_MODEL_LEN VLLM_ROCM_USE_AITER",
            BOOLEAN,
        ),
        **apply_to_each("VLLM_CPU_KVCACHE_SPACE MAX_JOBS", NUMBER),
    },
    speculative_methods=_METHODS,
    speculative_options=_SPECULATION,
    takes_dotted_keys=True,
)
