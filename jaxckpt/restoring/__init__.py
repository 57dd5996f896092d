"""From an open checkpoint to live state."""
