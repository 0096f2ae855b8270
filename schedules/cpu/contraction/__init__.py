"""The rules for contractions: `direct`, and `winograd` for 3x3 windows. Both use `registers`."""
