# Independent fp32 products that fill the chip: 500 pairs.
version: 1
chip: 950PR
params: {branches: 50, per_branch: 10, pairs: branches * per_branch, m: 64, k: 64, half: 64, dtype: fp32}
tensors:
  a: {shape: [pairs * m, k], dtype: dtype, init: rand}
  b: {shape: [pairs * 2 * half, k], dtype: dtype, init: rand}
  left: {shape: [pairs * m, half], dtype: fp32}
  right: {shape: [pairs * m, half], dtype: fp32}
steps:
  - {kernel: "kernels.py:mega", in: [a, b], out: [left, right], with: {pairs: pairs}}
