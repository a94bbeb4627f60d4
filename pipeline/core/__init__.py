"""Boxes, records and errors that every other package shares. NumPy only."""
