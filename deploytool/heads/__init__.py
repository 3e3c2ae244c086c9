"""What a model's outputs mean, and whether they still need NMS."""
