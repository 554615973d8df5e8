"""Training runs on GPU clusters whose figures others have published."""
