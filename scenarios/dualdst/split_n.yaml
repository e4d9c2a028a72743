# One product, split on N: one pair.
version: 1
chip: 950PR
params: {m: 64, k: 64, half: 64, dtype: fp16}
tensors:
  a: {shape: [m, k], dtype: dtype, init: rand}
  b: {shape: [2 * half, k], dtype: dtype, init: rand}
  left: {shape: [m, half], dtype: fp32}
  right: {shape: [m, half], dtype: fp32}
steps:
  - {kernel: "kernels.py:split_n", in: [a, b], out: [left, right]}
