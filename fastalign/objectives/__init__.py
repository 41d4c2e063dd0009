"""The maths of each loss as plain PyTorch on log-probs: the specification of the fused kernels."""
