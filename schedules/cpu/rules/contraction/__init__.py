"""The rule for contractions, `direct`, with its cache blocks, tasks and register tiles."""
