"""The checks of check_gpus.py. They need only Python 3.12 and PyTorch, without even NumPy."""
