"""Tracing, reading and writing TVM's tensor expressions."""
