"""What we know about transformers' models."""
