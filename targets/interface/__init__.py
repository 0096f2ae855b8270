"""The interface of a target, and the compiled image that it returns."""
