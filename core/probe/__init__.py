"""Puts a header through ComfyUI's own loaders, with no weights.

This package runs where ComfyUI does: in the server, or in a process of ComfyUI's Python that may
lack our requirements. It therefore imports only the standard library, torch, ComfyUI and itself.
"""
