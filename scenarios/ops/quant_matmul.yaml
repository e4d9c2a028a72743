# Activations are quantised row by row, multiplied in int8, and scaled back with a bias and GELU.
version: 1
chip: 950PR
params: {m: 512, k: 1024, n: 2048}
tensors:
  x: {shape: [m, k], dtype: bf16, init: randn}
  x8: {shape: [m, k], dtype: int8}
  row_scale: {shape: [m], dtype: fp32}
  weight: {shape: [n, k], dtype: int8, init: {randint: [-127, 128]}}
  scale: {shape: [n], dtype: fp32, init: 0.0004}
  bias: {shape: [n], dtype: bf16, init: randn}
  y: {shape: [m, n], dtype: bf16}
steps:
  - {op: dynamic_quant, in: [x], out: [x8, row_scale]}
  - {op: matmul, in: [x8, weight, scale, row_scale, bias], out: [y], with: {b_trans: true, activation: gelu}}
