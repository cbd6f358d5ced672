"""Names and layouts: one file for each on-disk dialect, reading into and writing from `Model`."""
