version: 1
extends: 950PR
cores: {count: 1}
hbm:
  bandwidth_gb_s: {value: 2, unit: TB/s, source: ours, status: measured}
