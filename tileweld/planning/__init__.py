"""Describes a call's kernel launches on meta tensors, before any data is touched."""
