"""The fused GPU kernel: `pytorch` calls it on CUDA tensors, and `registration` offers it to TensorRT."""
