"""The front end for plain PyTorch jobs."""
