"""The reference detector: its network, the scenes it learns from, and its training script."""
