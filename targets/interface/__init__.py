"""What a target provides, and the compiled image that it returns."""
