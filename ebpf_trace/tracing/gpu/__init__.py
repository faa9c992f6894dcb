"""Each traced process's GPUs, as NVIDIA's driver describes them through NVML."""
