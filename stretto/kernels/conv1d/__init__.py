from stretto.kernels.conv1d.op import conv1d, conv1d_step

__all__ = ["conv1d", "conv1d_step"]
