"""Run the real engine on a checkpoint's first layers, and compare each of its modules with ours on the same inputs."""
