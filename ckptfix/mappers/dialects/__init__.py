"""One file for each way in which producers name and lay out their tensors, and write their configs."""
