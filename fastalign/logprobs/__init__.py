"""The differentiable primitive: log-probs and statistics, from logits or hidden states."""
