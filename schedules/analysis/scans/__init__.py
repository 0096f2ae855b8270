"""Scans: a recurrence with the stages that read its steps, run a block of steps at a time."""
