"""`devit correct`: annotation files become corrections of an output, and its corrections become examples."""
