"""The names of variants."""

BASELINE = "BF16"
NVFP4 = "NVFP4"
FP8 = "FP8"
CHECKPOINT_VARIANTS = (NVFP4, FP8)
"""Folders that ModelOpt exports and vLLM serves. Every other variant is a GGUF."""
NVFP4_GGUF = "NVFP4_GGUF"
"""The NVFP4 checkpoint, repacked by llama.cpp's converter."""
MODELOPT_VARIANTS = (*CHECKPOINT_VARIANTS, NVFP4_GGUF)

_ALIASES = {"Q2": "Q2_K", "Q6": "Q6_K", "Q8": "Q8_0"} | {
    f"Q{bits}{suffix}": f"Q{bits}_K_M" for bits in (3, 4, 5) for suffix in ("", "_K")
}


def uses_imatrix(name: str) -> bool:
    return name not in (BASELINE, *MODELOPT_VARIANTS)


def canonical_name(name: str) -> str:
    name = name.strip().upper().replace("-", "_")
    return _ALIASES.get(name, name)
