"""What vLLM does with each family, one file for each. A family with no profile is not judged."""
