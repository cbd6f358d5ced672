"""Benchmarks, and the synthetic checkpoints that they run on."""
