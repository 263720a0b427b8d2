"""The Metal Shading Language, launched on PyTorch's MPS tensors."""
