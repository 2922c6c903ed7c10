"""What DeepSpeed and quantization libraries put on modules and parameters."""
