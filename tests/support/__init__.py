"""What the tests share. Nothing in here uses deepspeed_clean, so that it can serve as an independent measure."""
