"""Open, plan, stream, report. Nothing here prints or imports ComfyUI."""
