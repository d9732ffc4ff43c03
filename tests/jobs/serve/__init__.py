"""A package, so that the service stops when these tests end."""
