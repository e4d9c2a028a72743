# The routed experts of a DeepSeek-V3 decode layer, small by default. Try: --no-data --set shrink=1 --set ranks=32
# With `shrink: 1` it has the model's sizes: hidden 7168, 256 experts of width 2048, and top 8.
# With data, the gate decides the routing. With --no-data it is that of the `init` of expert_ids.
# Left out: the shared expert, and the gate's bias and its limit on groups of experts.
version: 1
chip: 910C
ranks: 4
options: {hccl_buffsize: 1024}
params:
  shrink: 8
  bs: 128 / shrink
  hidden: 7168 / shrink
  width: 2048 / shrink
  experts: 256 / shrink
  top_k: 8
  routing: uniform
  local: experts / ranks
  capacity: bs * ranks * min(local, top_k)
tensors:
  x: {shape: [bs, hidden], dtype: bf16, init: randn}
  gain: {shape: [hidden], dtype: bf16, init: 1 / sqrt(hidden)}  # The weights are not scaled, so this is.
  w_gate: {shape: [experts, hidden], dtype: bf16, init: randn}
  w_gate_up: {shape: [local, hidden, 2 * width], dtype: bf16, init: randn}
  w_down: {shape: [local, width, hidden], dtype: bf16, init: randn}
  normed: {shape: [bs, hidden], dtype: bf16}
  scores: {shape: [bs, experts], dtype: fp32}
  weights: {shape: [bs, top_k], dtype: fp32}
  total: {shape: [bs, 1], dtype: fp32}
  expert_ids: {shape: [bs, top_k], dtype: int32, init: {routing: routing, experts: experts}}
  expand_x: {shape: [capacity, hidden], dtype: bf16}
  expand_idx: {shape: [capacity, 3], dtype: int32}
  ends: {shape: [local], dtype: int64}
  counts: {shape: [experts], dtype: int32}
  gate_up: {shape: [capacity, 2 * width], dtype: bf16}
  activated: {shape: [capacity, width], dtype: bf16}
  expand_y: {shape: [capacity, hidden], dtype: bf16}
  y: {shape: [bs, hidden], dtype: bf16}
steps:
  - {name: norm, op: rms_norm, in: [x, gain], out: [normed]}
  - {name: gate, op: matmul, in: [normed, w_gate], out: [scores], with: {b_trans: true, activation: sigmoid}}
  - {name: top k, op: topk, in: [scores], out: [weights, expert_ids], with: {k: top_k}}
  - {name: sum weights, op: reduce_sum, in: [weights], out: [total], with: {dim: -1, keepdim: true}}
  - {name: scale weights, op: div, in: [weights, total], out: [weights]}
  - name: dispatch
    op: moe_dispatch
    in: [normed, expert_ids]
    out: [expand_x, expand_idx, ends, counts]
    with: {experts: experts, cumulative: true, expert_token_nums_type: 0}
  - {name: gate and up, op: grouped_matmul, in: [expand_x, w_gate_up, ends], out: [gate_up]}
  - {name: swiglu, op: swiglu, in: [gate_up, ends], out: [activated]}
  - {name: down, op: grouped_matmul, in: [activated, w_down, ends], out: [expand_y]}
  - name: combine
    op: moe_combine
    in: [expand_y, expert_ids, expand_idx, counts, weights]
    out: [y]
    with: {experts: experts, cumulative: true}
