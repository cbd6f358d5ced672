"""The compiled hot loops. Importing numba takes a while, so callers import these modules only when they need one."""
