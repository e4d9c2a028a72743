"""Host programs, streams and the tasks on them. Internal, but for what `cannsim_perf` exports."""
