# One rank's links are slow, and all wait for it. Try: compare --vary slowdown=1,2,8
version: 1
chip: 910C
ranks: 8
params: {count: 2097152, slowdown: 4, straggler: 5}
topology:
  slow: [{rank: straggler, factor: slowdown}]
tensors:
  x: {shape: [count], dtype: fp32, init: rand}
steps:
  - {op: all_reduce, in: [x], out: [x]}
