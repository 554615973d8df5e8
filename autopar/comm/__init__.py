"""A drop-in for `torch.distributed`, with launch discovery and a timing log."""
