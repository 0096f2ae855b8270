"""What the rules of every target need to know about a stage: its cost and its kind."""
