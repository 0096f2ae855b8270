"""Changes to a stage graph that keep its results, for every target."""
