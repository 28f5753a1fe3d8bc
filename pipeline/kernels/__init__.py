"""The networks' inner loops. `interface` says what each operation does, and three sets carry them out.

- `plain` is PyTorch. The others are tested against it, and it is the path for CPUs and for fp32.
- `fused` has cuBLAS products, with Triton for attention and all that lies between. It runs from the A100 on.
- `hopper` has our own products and attention for the H100 and H200, with that work in their epilogues.
"""
