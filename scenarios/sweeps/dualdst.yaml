# Where dual-dst pays: independent pairs, over K and their number. Try: cannsim-perf sweep sweeps/dualdst
version: 1
chip: 950PR
params: {pairs: 64, m: 128, k: 32, half: 64, dtype: fp16}
tensors:
  a: {shape: [m, k], dtype: dtype, init: rand}
  b: {shape: [2 * half * pairs, k], dtype: dtype, init: rand}
  out: {shape: [m, 2 * half * pairs], dtype: fp32}
steps:
  - {kernel: "../dualdst/kernels.py:max_gain", in: [a, b], out: [out], with: {half: half}}
sweep:
  k: ["16:1024:x2"]
  pairs: [1, 8, 32, 64, 128, 512]
  dual_dst: [off, on]
