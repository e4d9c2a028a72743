# A published matmul with GELU at 8192 cubed, through global memory or by dual-dst. Try: compare --vary dual=0,1 --no-data
version: 1
chip: 950PR
params: {size: 8192, block_m: 2048, block_n: 1024, blocks: 32, dual: 1}
tensors:
  a: {shape: [size, size], dtype: fp16, init: randn}
  b: {shape: [size, size], dtype: fp16, init: randn}
  c: {shape: [size, size], dtype: fp32}
steps:
  - kernel: "kernels.py:matmul_activation"
    reference: "kernels.py:activated"
    blocks: blocks
    in: [a, b]
    out: [c]
    with: {size: size, block_m: block_m, block_n: block_n, gelu: 1, dual: dual}
