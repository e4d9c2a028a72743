# One all-reduce over two servers, by each algorithm. Try: compare --vary algorithm=auto,ring,mesh,rhd,nhr
version: 1
chip: 910B2
ranks: 16
params: {count: 1048576, algorithm: auto}
tensors:
  x: {shape: [count], dtype: fp32, init: rand}
steps:
  - {op: all_reduce, in: [x], out: [x], with: {algorithm: algorithm}}
