"""What both targets share on the way from stages to code."""
