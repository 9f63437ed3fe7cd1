"""Stand-ins for NVIDIA's shared libraries, under its real Python packages.

Each function checks its arguments and computes its result from them, on the CPU. They are loaded for good, so they
need a process of their own: put `site/` on its PYTHONPATH.
"""


def install():
    """Before any of NVIDIA's packages is imported, since a library that is already loaded is the one that they take."""
    from stand_ins import cub, cublas, cudnn, cufft, cusolver, driver, nccl

    for each in driver, cublas, cufft, cusolver, cudnn, cub, nccl:
        each.install()
