"""Runs collectives and sends over lists of tensors, through gloo on CPUs and NCCL on GPUs."""
