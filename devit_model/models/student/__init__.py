"""A distilled detector: one pass of the adapted OWL-ViT at a static input size."""
