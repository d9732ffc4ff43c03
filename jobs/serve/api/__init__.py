"""The HTTP interface. It imports neither torch nor Ray."""
