"""The CUDA backend. Importing its modules needs CuPy."""
