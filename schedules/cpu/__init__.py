"""Schedules for CPUs. `plan` lists the passes and the rules."""
