"""The rules for contractions: `direct`, and `winograd` for windows. Both use `registers`."""
