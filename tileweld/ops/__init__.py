"""The operators: argument checks, autocast, autograd and registration with torch.compile."""
