"""The code that talks to the running ComfyUI."""
