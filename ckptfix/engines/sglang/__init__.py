"""What SGLang does with a checkpoint: its flags, its loaders, its MoE runners and its memory."""
