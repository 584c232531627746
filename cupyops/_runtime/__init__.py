"""What the engines and ops stand on: checks, types, layouts, memory, plans, launching and cuBLAS."""

try:
    import cupy  # noqa: F401
except ModuleNotFoundError as error:
    raise ImportError(
        "cupyops needs CuPy 14.2 or later. For CUDA 13, which PyPI's torch uses, install it with\n"
        '    pip install "cupy-cuda13x>=14.2" "cuda-toolkit[nvrtc,cudart]==13.*" "nvidia-cublas==13.*"\n'
        "or for CUDA 12 with\n"
        '    pip install "cupy-cuda12x>=14.2" "cuda-toolkit[nvrtc,cudart,cublas]==12.*"'
    ) from error
except OSError as error:  # CuPy creates its kernel cache as it loads
    error.add_note("cupyops: If this is the kernel cache, move it: export CUPY_CACHE_DIR=/a/writable/folder")
    raise
