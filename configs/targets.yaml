# The targets that a recipe can name. Memory and bandwidth are those of one GPU, from its maker's data sheet.
#   gpu             a pattern for the whole name that NVML gives, less "NVIDIA" and "GeForce". Every GPU of the machine
#                   must match it: a laptop's RTX 4090, a 3090 Ti, a MIG slice and a mix go by their own names.
#   vllm_hardware   the key by which vLLM's recipes know the machine
#   prompt_lengths, streams   the benchmark's sweep, where the recipe gives none
#   typical         the machine that `plan --gpus` assumes: the GPU as NVML reports it, and the host's RAM and physical
#                   cores for each GPU
cpu: {prompt_lengths: [128, 1024], streams: [2, 4]}
apple-silicon: {unified_memory: true, prompt_lengths: [128, 2048], streams: [2, 4]}  # memory and bandwidth vary by chip
# The next three also stand for their PCIe and NVL forms, and the A100 for that with 40 GB. The figures are of the SXM form.
a100:
  gpu: 'A100\b.*'
  memory_gib: 80
  bandwidth_gb_s: 2039
  typical: {name: NVIDIA A100-SXM4-80GB, memory_mib: 81920, capability: [8, 0], host_gib: 128, cores: 12}
h100:
  gpu: 'H100\b.*'
  memory_gib: 80
  bandwidth_gb_s: 3350
  vllm_hardware: h100
  typical: {name: NVIDIA H100 80GB HBM3, memory_mib: 81559, capability: [9, 0], host_gib: 200, cores: 14}
h200:
  gpu: 'H200\b.*'
  memory_gib: 140
  bandwidth_gb_s: 4800
  vllm_hardware: h200
  typical: {name: NVIDIA H200, memory_mib: 143771, capability: [9, 0], host_gib: 200, cores: 14}
b200:
  gpu: B200
  memory_gib: 179
  bandwidth_gb_s: 8000
  native_fp4: true
  vllm_hardware: b200
  typical: {name: NVIDIA B200, memory_mib: 183359, capability: [10, 0], host_gib: 250, cores: 14}
gb200:
  gpu: 'GB200\b.*'
  memory_gib: 185
  bandwidth_gb_s: 8000
  native_fp4: true
  vllm_hardware: gb200
  typical: {name: NVIDIA GB200, memory_mib: 189471, capability: [10, 0], host_gib: 220, cores: 36, arch: aarch64}
dgx-spark:
  gpu: GB10
  memory_gib: 119  # what the system leaves of 128
  unified_memory: true
  bandwidth_gb_s: 273
  native_fp4: true
  vllm_hardware: dgx_spark_gb10
  streams: [2, 4, 16]
  typical: {name: NVIDIA GB10, capability: [12, 1], host_gib: 119, cores: 20, arch: aarch64}
rtx-3090:
  gpu: RTX 3090
  memory_gib: 24
  bandwidth_gb_s: 936
  streams: [2, 4, 16]
  typical: {name: NVIDIA GeForce RTX 3090, memory_mib: 24576, capability: [8, 6], host_gib: 64, cores: 8}
rtx-4090:
  gpu: RTX 4090
  memory_gib: 24
  bandwidth_gb_s: 1008
  streams: [2, 4, 16]
  typical: {name: NVIDIA GeForce RTX 4090, memory_mib: 24564, capability: [8, 9], host_gib: 64, cores: 8}
rtx-5090:
  gpu: RTX 5090
  memory_gib: 32
  bandwidth_gb_s: 1792
  native_fp4: true
  vllm_hardware: rtx_5090
  streams: [2, 4, 16]
  typical: {name: NVIDIA GeForce RTX 5090, memory_mib: 32607, capability: [12, 0], host_gib: 64, cores: 8}
