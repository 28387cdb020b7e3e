"""Stretto's ops. Each folder holds a plain-torch reference, Triton device code, a launcher and the public function."""

from stretto.kernels.backend import Path

# Each op, with the limits of its own that hand a call over to torch.
OPS: dict[str, tuple[Path, ...]] = {
    "embedding": (Path.LOOKUP,),
    "norm": (Path.SMALL,),
    "linear": (Path.CUBLAS,),
    "activation": (),
    "rotary": (),
    "attention": (Path.WIDE_HEAD,),
    "paged_attention": (Path.WIDE_HEAD,),
    "cross_entropy": (),
    "conv1d": (),
    "recurrent": (),
    "sampling": (),
    "speculation": (),
}
