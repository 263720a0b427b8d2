"""What makes tile programs fast on CUDA: pipelined copies, swizzled tiles and the tensor cores."""
