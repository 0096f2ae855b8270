"""Search the rules' own configs for the fastest. `session` runs a search, and `tune` is its API."""
