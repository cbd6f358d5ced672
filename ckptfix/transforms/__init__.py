"""From `Model` to `Model`. Each transform is lazy, and returns the very same model if it has nothing to do."""
