# One pair, with an addition on AIV0 and a multiplication on AIV1.
version: 1
chip: 950PR
params: {m: 64, k: 64, half: 64, dtype: fp16}
tensors:
  a: {shape: [m, k], dtype: dtype, init: rand}
  b: {shape: [2 * half, k], dtype: dtype, init: rand}
  left: {shape: [m, half], dtype: fp32}
  right: {shape: [m, half], dtype: fp32}
steps:
  - {kernel: "kernels.py:asymmetric_scale", in: [a, b], out: [left, right]}
