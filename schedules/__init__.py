"""How to loop: rewrites, fusion and the scheduling rules."""
