# An all-reduce beside a vector kernel: AIV is quick, but needs its cores. Try: compare --vary expansion_mode=AI_CPU,AIV,CCU_SCHED
version: 1
chip: 950DT
ranks: 4
params: {count: 1048576, elements: 4194304}
tensors:
  x: {shape: [count], dtype: fp16, init: rand}
  total: {shape: [count], dtype: fp16}
  other: {shape: [elements], dtype: fp16, init: randn}
steps:
  - {op: all_reduce, in: [x], out: [total], stream: communication}
  - {op: gelu, in: [other], out: [other], stream: compute}
