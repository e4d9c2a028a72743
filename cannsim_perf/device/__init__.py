"""Instructions, device memory and their execution on the hardware model. Internal."""
