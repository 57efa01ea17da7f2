"""Removes the kernels' safeguards one at a time, to show that the tests notice."""
