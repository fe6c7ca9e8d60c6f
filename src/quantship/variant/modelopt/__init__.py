"""NVFP4 and FP8 checkpoints, made by NVIDIA ModelOpt."""
