# Independent products with a chain of additions on each half: 12 pairs.
version: 1
chip: 950PR
params: {pairs: 12, depth: 4, m: 64, k: 64, half: 64, dtype: fp16}
tensors:
  a: {shape: [pairs * m, k], dtype: dtype, init: rand}
  b: {shape: [pairs * 2 * half, k], dtype: dtype, init: rand}
  left: {shape: [pairs * m, half], dtype: fp32}
  right: {shape: [pairs * m, half], dtype: fp32}
steps:
  - {kernel: "kernels.py:long_chain", in: [a, b], out: [left, right], with: {pairs: pairs, depth: depth}}
