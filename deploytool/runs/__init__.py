"""What a model gives for images, whether it runs now or was recorded."""
