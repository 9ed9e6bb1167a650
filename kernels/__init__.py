"""C and CUDA sources. The headers in this folder hold the logic that both share."""
