"""In place of SGLang's compiled kernels, which it imports even where it runs plain torch instead."""


def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)

    def kernel(*args, **options):
        raise NotImplementedError(f"sgl_kernel.{name} was called")

    return kernel
