"""The built-in operators, each a plain `te` formula with no scheduling in it."""
