# Tokens go to their experts and straight back. Try: compare --vary routing=uniform,zipf,hot
version: 1
chip: 910C
ranks: 8
options: {hccl_buffsize: 1024}
params:
  bs: 64
  hidden: 2048
  experts: 32
  top_k: 2
  routing: uniform
  hot_expert: 13
  capacity: bs * ranks * min(experts / ranks, top_k)
tensors:
  x: {shape: [bs, hidden], dtype: bf16, init: randn}
  expert_ids: {shape: [bs, top_k], dtype: int32, init: {routing: routing, experts: experts, expert: hot_expert}}
  weights: {shape: [bs, top_k], dtype: fp32, init: rand}
  expand_x: {shape: [capacity, hidden], dtype: bf16}
  expand_idx: {shape: [capacity, 3], dtype: int32}
  expert_token_nums: {shape: [experts / ranks], dtype: int64}
  ep_recv_counts: {shape: [experts], dtype: int32}
  y: {shape: [bs, hidden], dtype: bf16}
steps:
  - name: dispatch
    op: moe_dispatch
    in: [x, expert_ids]
    out: [expand_x, expand_idx, expert_token_nums, ep_recv_counts]
    with: {experts: experts}
  - name: combine
    op: moe_combine
    in: [expand_x, expert_ids, expand_idx, ep_recv_counts, weights]
    out: [y]
    with: {experts: experts}
