"""Speed and memory, as ratios to peers timed in the same run. See docs/performance.md."""
