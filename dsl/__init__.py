"""What to compute: operators, the stage graph, gradients and declaration checks."""
