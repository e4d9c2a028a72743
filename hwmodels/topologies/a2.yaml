# The 910B: eight cards in a full mesh of HCCS links, and RoCE between servers.
version: 1
levels:
  - {name: HCCS, kind: mesh, size: 8, rate_gb_s: links.node_gb_s, latency_us: links.node_latency_us}
  - {name: RoCE, kind: switch, size: 512, rate_gb_s: links.cluster_gb_s, latency_us: links.cluster_latency_us}
