"""Let the ranks of a job work together: collectives, their transport, and which ranks share a disk."""
