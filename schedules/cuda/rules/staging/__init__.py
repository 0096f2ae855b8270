"""What the rules for products share: tiles in shared memory, their pipeline, and fragments."""
