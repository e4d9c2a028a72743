"""HCCL's collectives, as schedules of copies, reductions and notifies on real buffers. Internal."""
