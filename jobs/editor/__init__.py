"""`devit review --serve`: the editor on the images of a run. It loads no model, and starts no Ray."""
