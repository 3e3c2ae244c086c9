"""TensorRT: building engines, reading their files and running them."""
