"""What the tests share. No measure in here comes from deepspeed_clean."""
