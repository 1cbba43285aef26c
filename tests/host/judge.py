"""Loads sparse files with ComfyUI's real loaders, and says what they made of each.

It shares no code with weightpress's own check. It patches torch and ComfyUI freely, and believes
only ``load_state_dict`` and the types of the loaded weights. Each line of stdin is a JSON request.
"""

import json
import logging
import struct
import sys

import comfy.cli_args
import torch

comfy.cli_args.args.cpu = True
import comfy.sd  # noqa: E402
import comfy.utils  # noqa: E402
from comfy.quant_ops import QuantizedTensor  # noqa: E402

DTYPES = {
    "BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32, "U8": torch.uint8,
    "I8": torch.int8, "I64": torch.int64, "I32": torch.int32, "F8_E4M3": torch.float8_e4m3fn,
    "BOOL": torch.bool,
}  # fmt: skip
loaded = []


def read_header(path, return_metadata=False, **options):
    with open(path, "rb") as file:
        (length,) = struct.unpack("<Q", file.read(8))
        table = json.loads(file.read(length))
    metadata, tensors = table.pop("__metadata__", {}), {}
    declared = json.loads(metadata.pop("declarations", "{}"))
    for name, entry in table.items():
        tensors[name] = torch.empty(entry["shape"], dtype=DTYPES[entry["dtype"]], device="meta")
    for name, text in declared.items():
        tensors[name] = torch.tensor(list(text.encode()), dtype=torch.uint8)
    return (tensors, metadata) if return_metadata else tensors


def patch():
    register, load, to = (
        torch.nn.Module.register_parameter,
        torch.nn.Module.load_state_dict,
        torch.Tensor.to,
    )
    build_clip = comfy.sd.CLIP.__init__

    def register_on_meta(module, name, parameter):
        if type(parameter) is torch.nn.Parameter and not parameter.is_meta:
            parameter = torch.nn.Parameter(to(parameter, "meta"), requires_grad=False)
        register(module, name, parameter)

    def load_and_record(module, state, strict=True, assign=False):
        loaded.append((module, load(module, state, strict=strict, assign=True)))
        return loaded[-1][1]

    def stay_on_meta(tensor, *args, **options):
        if not tensor.is_meta:
            return to(tensor, *args, **options)
        dtypes = [value for value in (*args, *options.values()) if isinstance(value, torch.dtype)]
        return to(tensor, dtypes[0]) if dtypes else tensor

    def without_tokenizer(clip, target, **options):
        target.tokenizer = lambda **options: None
        build_clip(clip, target, **options)

    torch.nn.Module.register_parameter = register_on_meta
    torch.nn.Module.load_state_dict = load_and_record
    torch.Tensor.to = stay_on_meta
    torch.Tensor.item = lambda tensor: 0.0 if tensor.is_meta else tensor.reshape(()).tolist()
    torch.std = lambda tensor, *args, **options: torch.zeros(())
    comfy.sd.CLIP.__init__ = without_tokenizer
    comfy.model_management.load_models_gpu = lambda *args, **options: None
    comfy.utils.load_torch_file = read_header


def judge(path, node, kind):
    loaded.clear()
    model = None
    if node == "UNETLoader":
        model = comfy.sd.load_diffusion_model(path)
    elif node == "CheckpointLoaderSimple":
        model = comfy.sd.load_checkpoint_guess_config(path)[0]
    elif node == "CLIPLoader":
        comfy.sd.load_clip([path], clip_type=comfy.sd.CLIPType[kind.upper()])
    else:
        comfy.sd.load_vae_patcher(path)
    config = model.model.model_config if model else None
    modules = {id(module): module for root, _ in loaded for module in root.modules()}.values()
    weights = [getattr(module, "weight", None) for module in modules]
    return {
        "config": config and f"{type(config)} {config.unet_config | {'dtype': None}}",
        "missing": sorted(name for _, keys in loaded for name in keys.missing_keys),
        "unexpected": sorted(name for _, keys in loaded for name in keys.unexpected_keys),
        "quantized": sorted(list(w.shape) for w in weights if isinstance(w, QuantizedTensor)),
    }


if __name__ == "__main__":
    logging.disable(logging.CRITICAL)
    patch()
    for line in sys.stdin:
        try:
            with torch.inference_mode():
                reply = judge(*json.loads(line))
        except Exception as error:
            reply = {"error": repr(error)}
        print("REPLY", json.dumps(reply), flush=True)
