"""Annotation and prediction files in, and exports out: one module for each format."""
