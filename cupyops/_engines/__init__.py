"""The four engines. In each, `plan` chooses kernels and fills their params, and `run` records a pass."""
