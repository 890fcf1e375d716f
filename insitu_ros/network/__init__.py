"""The networks, defined once in torch, and the runtimes that run them. Only the definitions import torch."""
