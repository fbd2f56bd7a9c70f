"""Nerfstudio's viewer as our methods open it, and the pictures that it shares with TensorBoard."""
