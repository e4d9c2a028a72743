# Short kernels wait for the host, unless a graph replays them. Try: compare --vary graph=off,on
version: 1
chip: 950PR
params: {rows: 64, rounds: 5}
tensors:
  x: {shape: [rows, 256], dtype: fp32, init: randn}
  y: {shape: [rows, 256], dtype: fp32}
steps:
  - repeat: rounds
    steps:
      - repeat: 4
        steps:
          - {name: there, kernel: "kernels.py:halve_and_add_one", in: [x], out: [y]}
          - {name: back, kernel: "kernels.py:halve_and_add_one", in: [y], out: [x]}
