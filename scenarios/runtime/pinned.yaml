# Pinned memory copies faster than pageable, and lets the host go on. Try: compare --vary memory=host,pinned
version: 1
chip: 950PR
params: {rows: 4096, memory: pinned}
tensors:
  source: {shape: [rows, 256], dtype: fp32, init: randn, place: memory}
  x: {shape: [rows, 256], dtype: fp32}
  y: {shape: [rows, 256], dtype: fp32}
  result: {shape: [rows, 256], dtype: fp32, place: memory}
steps:
  - {name: upload, op: memcpy, in: [source], out: [x]}
  - {kernel: "kernels.py:halve_and_add_one", in: [x], out: [y]}
  - {name: download, op: memcpy, in: [y], out: [result]}
