"""Compile models into fused AscendC kernels and check them without an NPU."""
