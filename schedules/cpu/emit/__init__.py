"""From loop nests to low-level TVM functions. Borders, tails and accumulators are handled here."""
