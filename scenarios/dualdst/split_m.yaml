# One product, split on M: one pair.
version: 1
chip: 950PR
params: {half: 64, k: 64, n: 64, dtype: fp16}
tensors:
  a: {shape: [2 * half, k], dtype: dtype, init: rand}
  b: {shape: [n, k], dtype: dtype, init: rand}
  top: {shape: [half, n], dtype: fp32}
  bottom: {shape: [half, n], dtype: fp32}
steps:
  - {kernel: "kernels.py:split_m", in: [a, b], out: [top, bottom]}
