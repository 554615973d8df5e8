"""Every private or experimental name of torch that autopar uses, and every patch that it applies to torch.

Nothing else in the package knows which release it runs on. `tests/torch_compat` holds each patch to its effect.
"""
