"""One file for each family of checks. Each yields findings and prints nothing."""
