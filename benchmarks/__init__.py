"""Timings beside the peers, and what the compiler makes of the kernels."""
