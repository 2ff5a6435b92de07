"""The running process: the coordinator of ranks, devices, random streams and the user's own state."""
