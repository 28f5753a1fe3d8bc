"""The portable kernels, named `fused`: cuBLAS products, with Triton for all that lies between."""
