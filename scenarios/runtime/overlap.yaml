# The next batch uploads while this one is multiplied. Try: compare --vary copies=compute,copy
version: 1
chip: 950PR
params: {m: 1024, k: 1024, n: 4096, rounds: 2, copies: copy}
tensors:
  batch: {shape: [m, k], dtype: fp16, init: randn, place: pinned}
  weights: {shape: [n, k], dtype: fp16, init: randn}
  ping: {shape: [m, k], dtype: fp16}
  pong: {shape: [m, k], dtype: fp16}
  out: {shape: [m, n], dtype: fp32}
steps:
  # An upload waits for the product that last read its buffer, in the round before.
  - repeat: rounds
    steps:
      - {name: upload ping, op: memcpy, in: [batch], out: [ping], stream: copies, after: [use ping]}
      - {name: use ping, kernel: "kernels.py:product", in: [ping, weights], out: [out], stream: compute, after: [upload ping]}
      - {name: upload pong, op: memcpy, in: [batch], out: [pong], stream: copies, after: [use pong]}
      - {name: use pong, kernel: "kernels.py:product", in: [pong, weights], out: [out], stream: compute, after: [upload pong]}
