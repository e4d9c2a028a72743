# MoE as in DeepEP's low-latency benchmark: int8 to the experts and bf16 back. Try: --no-data --set ranks=32
version: 1
chip: 910C
ranks: 8
options: {hccl_buffsize: 1024}
params:
  bs: 128
  hidden: 7168
  experts: 256
  top_k: 8
  capacity: bs * ranks * min(experts / ranks, top_k)
tensors:
  x: {shape: [bs, hidden], dtype: bf16, init: randn}
  expert_ids: {shape: [bs, top_k], dtype: int32, init: {routing: uniform, experts: experts}}
  weights: {shape: [bs, top_k], dtype: fp32, init: rand}
  expand_x: {shape: [capacity, hidden], dtype: int8}
  expand_idx: {shape: [capacity, 3], dtype: int32}
  expert_token_nums: {shape: [experts / ranks], dtype: int64}
  ep_recv_counts: {shape: [experts], dtype: int32}
  scales: {shape: [capacity], dtype: fp32}
  from_experts: {shape: [capacity, hidden], dtype: bf16, init: randn}
  y: {shape: [bs, hidden], dtype: bf16}
steps:
  - name: dispatch
    op: moe_dispatch
    in: [x, expert_ids]
    out: [expand_x, expand_idx, expert_token_nums, ep_recv_counts, scales]
    with: {experts: experts}
  - name: combine
    op: moe_combine
    in: [from_experts, expert_ids, expand_idx, ep_recv_counts, weights]
    out: [y]
    with: {experts: experts}
