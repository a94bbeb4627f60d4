"""Shards, images, label files, tables and exports. No torch."""
