"""`python -m cupyops.demo` trains an embedding of handwritten digits. training.py is the tutorial."""
