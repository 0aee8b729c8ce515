"""Connects operators to cached plans, autograd and torch.compile."""
