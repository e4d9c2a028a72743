# The 950: eight cards in a full mesh of UB links, with a Clos network above.
version: 1
levels:
  - {name: UB mesh, kind: mesh, size: 8, rate_gb_s: links.node_gb_s, latency_us: links.node_latency_us}
  - {name: Clos, kind: switch, size: 512, rate_gb_s: links.cluster_gb_s, latency_us: links.cluster_latency_us}
