"""Parts of workflows that record a tiny model as it is sampled."""

import os
import uuid
import zlib


def sampling(name, seed, probes=2, **changed):
    """Load, calibrate, sample and take a snapshot."""
    sampler = {"seed": seed, "steps": 2, "cfg": 1, "sampler_name": "euler", "scheduler": "simple"}
    sampler |= {"model": ["sampled" if "sampled" in changed else "calibrate", 0], "denoise": 1}
    text = ["text" if "text" in changed else "inputs", 0]
    sampler |= {"positive": text, "negative": text, "latent_image": ["inputs", 1]}
    model = ["lora" if "lora" in changed else "loader", 0]
    snapshot = {"model": ["calibrate", 0], "latent": ["sampler", 0], "reset": False}
    # A recording outlives its workflow, so each test asks for its own amount of memory.
    memory = 1 + zlib.crc32(os.environ.get("PYTEST_CURRENT_TEST", "").encode()) / 2**40
    calibrate = {"model": model, "memory_gb": memory, "probes": probes}
    return {
        "loader": ("UNETLoader", {"unet_name": name, "weight_dtype": "default"}),
        "calibrate": ("WeightpressCalibrate", calibrate),
        "inputs": ("ProbeInputs", {"model": ["loader", 0]}),
        "sampler": ("KSampler", sampler),
        "snapshot": ("WeightpressSnapshot", snapshot),
    } | changed


def prompt(seed):
    return "ProbePrompt", {"conditioning": ["inputs", 0], "seed": seed}


def hooks(comfy, nodes):
    probe = "ProbeHooks", {"model": ["loader", 0], "nonce": str(uuid.uuid4())}
    return comfy.run(loader=nodes["loader"], probe=probe)["probe"]["hooks"]
