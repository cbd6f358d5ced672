"""Hold a live server to the log-probabilities of the checkpoint's own weights. Only `computing` imports torch."""
