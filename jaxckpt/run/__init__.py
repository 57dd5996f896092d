"""A folder of steps: list, commit, fall back, prune."""
