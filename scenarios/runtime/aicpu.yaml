# An AICPU task between two kernels leaves the cores idle. Try: compare --vary threads=1,4
version: 1
chip: 950PR
params: {rows: 32, threads: 1}
tensors:
  x: {shape: [rows, 256], dtype: fp32, init: randn}
  scaled: {shape: [rows, 256], dtype: fp32}
  ordered: {shape: [rows, 256], dtype: fp32}
  y: {shape: [rows, 256], dtype: fp32}
steps:
  - {name: before, kernel: "kernels.py:halve_and_add_one", in: [x], out: [scaled]}
  - kernel: "kernels.py:sort_rows"
    reference: "kernels.py:sorted_rows"
    blocks: threads
    in: [scaled]
    out: [ordered]
    with: {rows: rows, columns: 256, ns_per_comparison: 1}  # The cost is this scenario's own guess.
  - {name: after, kernel: "kernels.py:halve_and_add_one", in: [ordered], out: [y]}
