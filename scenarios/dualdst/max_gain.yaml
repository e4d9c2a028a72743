# A short K and large halves, so that the copies out of L0C weigh most: 8 pairs.
version: 1
chip: 950PR
params: {pairs: 8, m: 128, k: 32, half: 64, dtype: fp16}
tensors:
  a: {shape: [m, k], dtype: dtype, init: rand}
  b: {shape: [2 * half * pairs, k], dtype: dtype, init: rand}
  out: {shape: [m, 2 * half * pairs], dtype: fp32}
steps:
  - {kernel: "kernels.py:max_gain", in: [a, b], out: [out], with: {half: half}}
