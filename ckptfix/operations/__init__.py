"""The public functions. They decide what to read, check, change and write; they print nothing."""
