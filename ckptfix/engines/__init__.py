"""What each serving engine does with each layout, on each release and GPU. `registry` lists the engines."""
