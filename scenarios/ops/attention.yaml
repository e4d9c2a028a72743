# Flash attention, whose scores and outputs reach the vector cores by dual-dst.
version: 1
chip: 950PR
params: {batch: 1, heads: 8, kv_heads: heads, tokens: 1024, size: 128, causal: true, dtype: bf16}
tensors:
  q: {shape: [batch, heads, tokens, size], dtype: dtype, init: randn}
  k: {shape: [batch, kv_heads, tokens, size], dtype: dtype, init: randn}
  v: {shape: [batch, kv_heads, tokens, size], dtype: dtype, init: randn}
  out: {shape: [batch, heads, tokens, size], dtype: dtype}
steps:
  - {op: flash_attention, in: [q, k, v], out: [out], with: {is_causal: causal}}
