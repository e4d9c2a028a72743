# One die of the two on a card. Each die is a device and a rank.
version: 1
name: 910C
soc_name: Ascend910_9381
extends: families/a2.yaml
family: a3

cores:
  count: {value: 24, unit: cores, source: INI, status: spec}
  clock_mhz: {value: 1800, unit: MHz, source: INI, status: spec}
host_link:
  h2d_gb_s: {value: 54, unit: GB/s, source: MS, status: measured}
  d2h_gb_s: {value: 38, unit: GB/s, source: MS, status: measured}
  start_us: {value: 65, unit: us, source: MS, status: measured}
links:
  card_gb_s: {value: 270, unit: GB/s, source: SHMEM (SIO), status: spec}
  card_efficiency: {value: 0.42, unit: share, source: GUESS, status: assumed}
  super_node_efficiency: {value: 1, unit: share, source: GUESS (the rate is one that was reached), status: assumed}
  card_latency_us: {value: 0.2, unit: us, source: MSM, status: assumed}
  node_gb_s: {value: 196, unit: GB/s, source: SHMEM (seven links), status: spec}
  node_efficiency: {value: 0.85, unit: share, source: GUESS, status: assumed}
  node_latency_us: {value: 1.3, unit: us, source: MATRIX, status: measured}
  super_node_gb_s: {value: 157, unit: GB/s, source: MSM, status: assumed}
  super_node_latency_us: {value: 6, unit: us, source: MATRIX, status: measured}
  cluster_gb_s: {value: 24.5, unit: GB/s, source: MSM (RoCE), status: assumed}
  cluster_latency_us: {value: 5.5, unit: us, source: MSM, status: assumed}
hccl:
  aicpu_start_us: {value: 10, unit: us, source: GUESS, status: assumed}
  aicpu_step_us: {value: 4, unit: us, source: GUESS, status: assumed}
  aicpu_expand_us: {value: 100, unit: us, source: GUESS, status: assumed}
  aicpu_round_us: {value: 8, unit: us, source: GUESS, status: assumed}
  aiv_start_us: {value: 2, unit: us, source: GUESS, status: assumed}
  aiv_step_us: {value: 0.3, unit: us, source: GUESS, status: assumed}
  aiv_flag_ns: {value: 160, unit: ns, source: GUESS, status: assumed}
  aiv_window_kib: {value: 32, unit: KiB, source: GUESS, status: assumed}
  reduce_efficiency: {value: 0.85, unit: share, source: GUESS, status: assumed}
moe:
  start_us: {value: 35, unit: us, source: GUESS, status: assumed}
  slot_ns: {value: 3000, unit: ns, source: GUESS, status: assumed}
