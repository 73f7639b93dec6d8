"""Faster and leaner float32 kernels for a CPU, which stand in for a stock model's during a pass."""
