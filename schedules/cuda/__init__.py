"""Schedules for NVIDIA GPUs. `plan` lists the passes and the rules."""
