# A hand-scheduled vector add, with one buffer or two. Try: compare --vary buffers=1,2
version: 1
chip: 910B2
params: {n: 1048576, tile: 4096, buffers: 2, blocks: 8}
tensors:
  x: {shape: [n], dtype: fp32, init: randn}
  y: {shape: [n], dtype: fp32, init: randn}
  z: {shape: [n], dtype: fp32}
steps:
  - kernel: "vector_add.py:vector_add"
    reference: "vector_add.py:reference"
    blocks: blocks
    in: [x, y]
    out: [z]
    with: {n: n, tile: tile, buffers: buffers}
