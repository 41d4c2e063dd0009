"""DPO and its family, KTO, the reference-free losses and the reward model."""
