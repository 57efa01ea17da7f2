"""Counts what cannot be timed without a GPU. These are counts, and say nothing of TFLOP/s."""
