"""Where each parameter's values are now, and gathering them. It works on running engines too."""
