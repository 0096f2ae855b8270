"""What both targets share on the way from loops to code."""
