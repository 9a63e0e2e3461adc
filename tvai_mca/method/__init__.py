"""The methods in plain PyTorch, for any engine: settings, segments, positions and contrast."""
