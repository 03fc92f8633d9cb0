"""Turns PyTorch's calls into events. Every private name of PyTorch that we use is here."""
