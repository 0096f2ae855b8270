"""Plain data that passes between schedules and targets. Nothing here imports TVM."""
