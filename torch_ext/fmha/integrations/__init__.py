"""Attention for transformers, vLLM and SGLang. Each subpackage needs its engine, and no other."""
