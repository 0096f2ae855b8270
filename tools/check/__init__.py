"""Check any declaration's kernel and gradient, with no reference needed."""
