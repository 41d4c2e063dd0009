"""GRPO, PPO, REINFORCE and IS reshape."""
