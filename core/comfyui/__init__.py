"""Everything that weightpress knows about stock ComfyUI. Nothing here imports ComfyUI."""
