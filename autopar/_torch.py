"""Every import of a private torch module, in one place."""


def allow_foreach(tensor_type: type) -> None:
    """Let optimizers and gradient clipping choose their list kernels for a tensor subclass."""
    from torch.optim.optimizer import _foreach_supported_types as for_optimizers
    from torch.utils._foreach_utils import _foreach_supported_types as for_clipping

    for types in (for_optimizers, for_clipping):
        if tensor_type not in types:
            types.append(tensor_type)  # type: ignore[arg-type]
