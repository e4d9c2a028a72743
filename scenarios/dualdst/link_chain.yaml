# Each product feeds the next, so the savings add up: 12 pairs.
# K equals `half` and all is fp32, because a half is the next input as it stands.
version: 1
chip: 950PR
params: {pairs: 12, m: 64, half: 32}
tensors:
  a: {shape: [m, half], dtype: fp32, init: rand}
  b: {shape: [pairs * 2 * half, half], dtype: fp32, init: rand}
  left: {shape: [m, half], dtype: fp32}
  right: {shape: [m, half], dtype: fp32}
steps:
  - {kernel: "kernels.py:link_chain", in: [a, b], out: [left, right]}
