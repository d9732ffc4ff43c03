"""Run a model on a GPU with static shapes, from CUDA graphs."""
