"""Scripts for the engine's own Python. They import nothing of ckptfix, and a reproducer is a copy of them."""
