"""Matching, average precision and thresholds. No torch."""
