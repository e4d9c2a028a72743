# One die of the two on a card. Each die is a device and a rank.
version: 1
name: 910C
soc_name: Ascend910_9381
extends: families/a2.yaml

cores:
  count: {value: 24, unit: cores, source: INI, status: spec}
  clock_mhz: {value: 1800, unit: MHz, source: INI, status: spec}
host_link:
  h2d_gb_s: {value: 54, unit: GB/s, source: MS, status: measured}
  d2h_gb_s: {value: 38, unit: GB/s, source: MS, status: measured}
  start_us: {value: 65, unit: us, source: MS, status: measured}
peer_link:
  rate_gb_s: {value: 196, unit: GB/s, source: SHMEM (through the switch), status: spec}
