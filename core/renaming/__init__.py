"""Giving a model that diffusers or transformers saved the names and the settings of ComfyUI.

ComfyUI's loader renames a few of these models itself, but it drops their scales, and it cannot fuse
q, k and v that each have their own scale.
"""
