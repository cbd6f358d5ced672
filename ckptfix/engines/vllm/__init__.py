"""vLLM: what its loaders and kernels need, as rules with their evidence. `engine` is the way in."""
