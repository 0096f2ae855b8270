"""The expression language that `te` is read into. See `expr` for its nodes."""
