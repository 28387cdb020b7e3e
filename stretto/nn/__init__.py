"""Drop-in layers: torch.nn's constructors, state_dict keys, shapes and errors, on our kernels."""
