"""Speed and memory, as ratios to peers in the same run. docs/benchmark.md has the method."""
