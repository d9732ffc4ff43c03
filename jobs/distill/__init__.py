"""`devit distill`: train a fast student on a bank's labels for a sample of a collection."""
