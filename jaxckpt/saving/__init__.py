"""From live state to a checkpoint: describe, plan, stage, write, commit. `pipeline` runs them."""
