"""From live state to a written checkpoint."""
