"""Turn a build request into a compiled image, through the caches."""
