# The smallest MoE dispatch: one expert on each rank, and one expert for each token.
version: 1
chip: 950PR
ranks: 2
params: {bs: 4, h: 16}
tensors:
  x: {shape: [bs, h], dtype: fp16, init: rand}
  expert_ids: {shape: [bs, 1], dtype: int32, init: {routing: uniform, experts: ranks}}
  expand_x: {shape: [bs * ranks, h], dtype: fp16, init: zeros}
  expand_idx: {shape: [bs * ranks, 3], dtype: int32, init: zeros}
  expert_token_nums: {shape: [1], dtype: int64}
  ep_recv_counts: {shape: [ranks], dtype: int32}
steps:
  - op: moe_dispatch
    in: [x, expert_ids]
    out: [expand_x, expand_idx, expert_token_nums, ep_recv_counts]
    with: {experts: ranks}
