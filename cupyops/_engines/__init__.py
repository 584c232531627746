"""The engines: kernels that several ops share. Each chooses their variants and records their launches."""
