"""Manifests: lists of paths or URLs, named as INPUT. Each file that one names is a source."""
