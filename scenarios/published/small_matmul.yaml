# Six published small matmuls, stored by FIX or by dual-dst and MTE3. Try: compare --vary dual=0,1
# Their m, k and n: 567, 399, 488; 1226, 399, 1557; and 2048 or 2058, 256, 2048 or 2038.
version: 1
chip: 950PR
params: {m: 2048, k: 256, n: 2038, blocks: 32, dual: 1}
tensors:
  a: {shape: [m, k], dtype: fp16, init: randn}
  b: {shape: [n, k], dtype: fp16, init: randn}
  c: {shape: [m, n], dtype: fp32}
steps:
  - kernel: "kernels.py:matmul"
    reference: "kernels.py:product"
    blocks: blocks
    in: [a, b]
    out: [c]
    with: {m: m, k: k, n: n, dual: dual}
