"""One file for each model family. Each defines `FAMILY`, and is found by being in this folder."""
