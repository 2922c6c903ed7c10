"""What DeepSpeed keeps for the whole process: globals, patched PyTorch names and process groups."""
