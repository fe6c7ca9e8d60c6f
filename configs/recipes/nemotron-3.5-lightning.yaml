# For nvidia/NVIDIA-Nemotron-3.5-Lightning-30B-A3B-BF16: Mamba with experts, 30B parameters of which 3B are active.
#
# Not run at full size, nor on any of its targets. It passes `quantship lint` on the locked vLLM; the choice of kernels
# follows NVIDIA's recipe for vLLM 0.27.1, less --mamba-cache-mode, which vLLM has since removed.
version: 1
variants: [NVFP4, BF16]
targets: [h100, gb200, dgx-spark]

modelopt:
  scheme: W4A16  # an H100 has no FP4 arithmetic, so it can verify weights only
  layers: mamba-moe-conservative
  kv_cache: fp8

serve:
  vllm:
    args:
      - --max-model-len auto  # the model offers a million tokens
      - --max-num-batched-tokens 16384
      - --mamba-backend flashinfer  # compiles its kernels at the first start
      - --enable-prefix-caching
    features:
      tool_calling:
        description: Tool calls, in Qwen3's XML form
        args: [--enable-auto-tool-choice, --tool-call-parser qwen3_xml]
      reasoning:
        description: Returns the reasoning apart from the answer
        args: [--reasoning-parser nemotron_v3]
      mamba_cache:
        description: Keeps the Mamba state in FP16, rounded stochastically
        args:
          - --mamba-ssm-cache-dtype float16
          - --enable-mamba-cache-stochastic-rounding
          - --mamba-cache-philox-rounds 5
    speculative:
      mtp:
        description: Drafts with the checkpoint's own prediction heads
        method: mtp
        tokens: 3
      dflash:
        description: Drafts a block at a time with NVIDIA's DFlash model
        method: dflash
        draft: nvidia/NVIDIA-Nemotron-3.5-Lightning-30B-A3B-NVFP4-DFlash
        tokens: 3
        options: {attention_backend: FLASHINFER}
        variants: [NVFP4]  # no draft is published for BF16
    overrides:
      - variants: [NVFP4]
        args: [--kv-cache-dtype fp8, --moe-backend marlin]
      - variants: [NVFP4]
        targets: [h100]
        args:
          - --moe-backend humming
          - --linear-backend humming
          - --mamba-ssu-algorithm horizontal
          - --max-num-seqs 256
          - --max-num-batched-tokens 32768
      - targets: [h100]
        speculative: [mtp, dflash]
        args: [--mamba-ssu-algorithm auto]  # with speculation, FlashInfer has `horizontal` on Blackwell only
      - variants: [BF16]
        args: [--moe-backend flashinfer_cutlass, --max-num-seqs 32]  # each sequence takes a block of Mamba state
      - targets: [dgx-spark]
        args: [--gpu-memory-utilization 0.7]  # the GPU shares the system's memory
      - targets: [gb200, dgx-spark]
        speculative: [mtp]
        options: {moe_backend: triton}
