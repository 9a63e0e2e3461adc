"""What goes around `generate`."""
