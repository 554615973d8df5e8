"""Holds autopar against eager PyTorch and DDP, on code that was not written with it in mind."""
