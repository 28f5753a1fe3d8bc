"""The model's inner loops, three times over. Each class overrides the last, and is tested against `plain`.

- `plain`: PyTorch. The definition of each operation, and the path for CPUs and for fp32.
- `fused`: cuBLAS products, with Triton for attention and all that lies between. Any GPU from the A100 on.
- `hopper`: our own products and attention for the H100 and H200, with that work in their epilogues.
"""
