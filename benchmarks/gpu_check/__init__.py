"""The GPU tests, and each job's speed beside PyTorch, in ten minutes."""
