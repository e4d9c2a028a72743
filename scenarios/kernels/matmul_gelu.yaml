# A hand-scheduled matmul with GELU, by dual-dst or two single copies. Try: compare --vary dual=0,1
version: 1
chip: 950PR
params: {m: 2048, k: 512, n: 2048, dual: 1, blocks: 32}
tensors:
  a: {shape: [m, k], dtype: fp16, init: randn}
  b: {shape: [n, k], dtype: fp16, init: randn}
  c: {shape: [m, n], dtype: fp32}
steps:
  - kernel: "matmul_gelu.py:matmul_gelu"
    reference: "matmul_gelu.py:reference"
    blocks: blocks
    in: [a, b]
    out: [c]
    with: {m: m, k: k, n: n, dual: dual}
