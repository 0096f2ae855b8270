"""`opkiln.tune` beside TVM's MetaSchedule: `python -m opkiln.tools.bench.metaschedule`."""
