"""Traces one training step of a PyTorch model, and prints it as `hp` IR."""
