"""Runs the modules on a CPU through OpenVINO, or on a GPU through CUDA graphs."""
