"""What each vLLM release and GPU does with each layout, as data with its evidence."""
