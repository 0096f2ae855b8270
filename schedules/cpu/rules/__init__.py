"""The CPU rules, which turn stages into loops, and the helpers that they share."""
