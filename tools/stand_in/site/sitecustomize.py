"""Python imports this at start-up, in every process of a command that runs over the stand-in."""

import ctypes
import os
import warnings

if stub := os.environ.get("FMHA_STAND_IN_LIBTORCH_HIP"):
    ctypes.CDLL(stub, ctypes.RTLD_LOCAL)  # as a ROCm torch loads the real one

if os.environ.get("FMHA_STAND_IN_HOST_KERNELS"):
    import host_kernels

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Warning only once for all operators")  # that they are overridden
        host_kernels.register()
