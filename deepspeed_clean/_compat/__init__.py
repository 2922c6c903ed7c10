"""Every private name of DeepSpeed and PyTorch that the package uses. Features are tested for, never versions."""
