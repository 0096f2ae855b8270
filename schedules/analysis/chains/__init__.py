"""Chains of reductions: a matrix product, functions of its elements, and reductions of those.

A *sweep* computes several such reductions, its *sinks*, in one pass over tiles of the product,
which is never stored.
"""
