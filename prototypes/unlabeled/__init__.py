"""Unlabeled images, which self-training and distillation learn from: sampling and pseudo-labels."""
