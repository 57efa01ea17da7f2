"""Helpers that the drop-ins, the integrations, `fmha.distributed` and the commands share."""
