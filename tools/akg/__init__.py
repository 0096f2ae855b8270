"""AKG's test harness and operators, which `opkiln.kernel_exec` publishes."""
