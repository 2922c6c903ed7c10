"""An engine's state, moved away for a sleep or copied for a snapshot."""
