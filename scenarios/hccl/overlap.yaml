# A matmul and then its all-reduce, and after them the two overlapped in one operator.
version: 1
chip: 950PR
ranks: 4
options: {expansion_mode: AIV, l2: warm}  # Warm, or the first matmul alone would pay for the misses.
params: {m: 4096, k: 2048, n: 1024}
tensors:
  a: {shape: [m, k], dtype: fp16, init: randn}
  b: {shape: [k, n], dtype: fp16, init: randn}
  product: {shape: [m, n], dtype: fp16}
  serial: {shape: [m, n], dtype: fp16}
  overlapped: {shape: [m, n], dtype: fp16}
steps:
  - {op: matmul, in: [a, b], out: [product]}
  - {op: all_reduce, in: [product], out: [serial]}
  - {op: matmul_all_reduce, in: [a, b], out: [overlapped]}
