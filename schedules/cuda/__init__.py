"""Schedules for NVIDIA GPUs. `planner` lists the rules, each in a file of its own."""
