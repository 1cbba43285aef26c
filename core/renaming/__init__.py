"""Giving a model that diffusers or transformers saved the names and the settings of ComfyUI.

ComfyUI's loader renames a few of these models itself, but it drops their scales, and it cannot fuse
q, k and v that each have their own scale.

The host tests convert a small model of each kind, and compare its output in ComfyUI 0.33 with that
in its own library. Real-size headers must get exactly the tensors of ComfyUI's classes. Some models
need another check:

ComfyUI builds Cosmos 1 only at full size, so diffusers' conversion back is compared. For the same
reason, small Gemma, Mistral and Qwen2.5-VL models run in ComfyUI's classes without its loader, on
text only. SD3 and Z-Image are compared with ComfyUI's own renaming.

ComfyUI computes two things unlike diffusers: the positions in CogVideoX 1.0, and the order in which
LTX-2's audio and video attend to each other. So CogVideoX 1.5 is compared, and LTX-2's audio is
compared only where it does not act on the video.
"""
