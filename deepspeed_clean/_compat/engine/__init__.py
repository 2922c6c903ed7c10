"""An engine and its optimizer: their parts, methods and optional features."""
