"""Distill a bank into a student: a single low-resolution pass of OWL-ViT, trained on pseudo-labels."""
