"""Augmentation, recipes and the training loop. No Ray."""
