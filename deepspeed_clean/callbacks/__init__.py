"""`watch()` as a callback: one module for each framework, which imports that framework."""
