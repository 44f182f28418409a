"""Tensors, their storages, and symbolic sizes."""
