# ATB reuses a cached executor, and so skips aclnn's first phase. Try: compare --vary reuse=off,on
version: 1
chip: 950PR
params: {rounds: 20, reuse: on}
tensors:
  x: {shape: [32, 128], dtype: fp16, init: randn}
  tiled: {shape: [4, 64, 128], dtype: fp16}
steps:
  - repeat: rounds
    steps:
      - {op: atb_repeat, in: [x], out: [tiled], with: {multiples: [4, 2, 1], reuse: reuse}}
