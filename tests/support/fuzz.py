"""Damaged headers, declarations, indexes, recipes, configs and artefacts must give our own errors.

python tests/fuzz.py SECONDS [FIRST_SEED]     (of processor time; the tests run the first seeds)
"""

import copy
import json
import math
import random
import shutil
import sys
import tempfile
import time
import traceback
from collections import Counter
from pathlib import Path

import safetensors
import yaml

import weightpress as wp
from weightpress.core.base.dtypes import BITS
from weightpress.core.conventions.comfy_formats import FOREIGN, STOCK
from weightpress.core.formats import FORMATS

ODD = [None, True, False, 0, 1, -1, 2, 3, 16, 64, 128, 2**31, 2**63, 2**64, 10**400, 0.5, 1e308]
ODD += [
    math.nan,
    math.inf,
    "",
    " ",
    "1",
    "1e-3",
    "*",
    "(",
    "{x}",
    "../m",
    "a\0",
    "\ud800",
    "٣",
    "²",
]
ODD += [[], {}, [[]], [0], [0, 0], [1, 1], [128, 128], ["128", "128"], {"": {}}, "x" * 300]
WORDS = [*STOCK, *FOREIGN, *FORMATS, *BITS, "keep", "best", "convrot", "group_size", "params"]
WORDS += ["convrot_groupsize", "linear_dtype", "format", "layers", "modelopt", "compressed-tensors"]
ENDINGS = ["weight", "bias", "weight_scale", "weight_scale_2", "scale_weight", "weight_scale_inv"]
ENDINGS += [
    "input_scale",
    "pre_quant_scale",
    "weight_packed",
    "weight._data",
    "comfy_quant",
    "scale",
]
TOKENS = [
    *'{}[]:,"\\*&!|>?-#\t\n\r 0.e',
    "-0",
    "null",
    "\\u0000",
    "\\ud800",
    "\ufeff",
    "<<: ",
    "---\n",
]
TOKENS += ["&a ", "*a", "!!set ", "(a+)+", "{9999}", "(?i)", "1e999", "[" * 2000]
LAYER = "blocks.0.a"


def changed(value, chance):
    """With one node replaced, removed, repeated or renamed."""
    if not isinstance(value, dict | list) or not value or chance.random() < 0.08:
        if type(value) is int and chance.random() < 0.5:
            return chance.choice([value + 1, value - 1, 2 * value, value // 2])
        return copy.deepcopy(chance.choice(chance.choice([ODD, ODD, WORDS])))
    value = copy.copy(value)
    key, roll = (
        chance.choice(list(value) if isinstance(value, dict) else range(len(value))),
        chance.random(),
    )
    if roll < 0.7:
        value[key] = changed(value[key], chance)
    elif roll < 0.8:
        del value[key]
    elif isinstance(value, list):
        value.append(value[key])
    else:
        names = [key.upper(), f"{LAYER}.{chance.choice(ENDINGS)}", chance.choice(WORDS), f"m.{key}"]
        value[chance.choice(names)] = value.pop(key) if roll < 0.9 else changed(value[key], chance)
    return value


def damaged(document, chance, dump=json.dumps):
    for _ in range(chance.choice([0, 1, 1, 1, 2, 4])):
        document = changed(document, chance)
    data = bytearray(dump(document).encode())
    for _ in range(chance.choice([0, 0, 0, 1, 3])):
        at = chance.randrange(len(data) + 1)
        new = chance.choice([chance.choice(TOKENS).encode(), chance.randbytes(1), b""])
        data[at : at + chance.choice([0, 1, 1, 8])] = new
    return bytes(data)


def write(path, tensors, metadata=None, dump=lambda header: json.dumps(header).encode()):
    """Each tensor is (dtype, shape) or bytes."""
    header, data = {"__metadata__": metadata or {}}, b""
    for name, tensor in tensors.items():
        dtype, shape = ("U8", [len(tensor)]) if isinstance(tensor, bytes) else tensor
        new = (
            tensor if isinstance(tensor, bytes) else b"\x38" * (math.prod(shape) * BITS[dtype] // 8)
        )
        span = [len(data), len(data := data + new)]
        header[name] = {"dtype": dtype, "shape": list(shape), "data_offsets": span}
    text = dump(header)
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)
    return path


def layer_in(chance):
    format = chance.choice([f for f in FORMATS.values() if f.declaration]).for_width(64)
    parts = format.layout((32, 64)).items()
    return {f"{LAYER}.{role}": (part.dtype, part.shape) for role, part in parts}, format.declaration


def use(path, chance):
    json.dumps(wp.inspect(path, gpu="8.9").to_dict())
    checkpoint = wp.load(path, source_layout=chance.choice([None, "comfy", "modelopt"]))
    step = chance.choice([wp.convert, wp.dequantize, lambda c: wp.quantize(c, preset="all")])
    convention = chance.choice(["comfy", "comfy", "comfy", "legacy", "deepseek", "sidecar"])
    str(wp.save(step(checkpoint), convention=convention, dry_run=chance.random() < 0.7))


def header(folder, chance):
    tensors = layer_in(chance)[0] | {"empty": ("F32", (0, 3)), "one": ("BF16", ())}
    path = write(folder / "m.safetensors", tensors, {"a": "b"}, lambda h: damaged(h, chance))
    has_more_bytes = "bytes follow the last tensor" in str(wp.inspect(path, gpu="8.9"))
    data = path.read_bytes()
    entries = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
    entries.pop("__metadata__", None)
    # We do not look into other fields of an entry, and read past bytes that follow the data.
    if all(len(entry) == 3 for entry in entries.values()) and not has_more_bytes:
        with safetensors.safe_open(path, "numpy") as file:
            assert set(file.keys()) == entries.keys()
    use(path, chance)


def declaration(folder, chance):
    (tensors, declared), metadata = layer_in(chance), {}
    for _ in range(chance.choice([0, 0, 1, 2])):
        name, old = f"{LAYER}.{chance.choice(ENDINGS)}", chance.choice(list(tensors))
        shape = [chance.choice([0, 1, 2, 4, 8, 32, 64]) for _ in range(chance.randrange(4))]
        new = (
            chance.choice([d for d in BITS if BITS[d] >= 8]),
            chance.choice([shape, tensors[old][1]]),
        )
        tensors[chance.choice([name, old])] = tensors.pop(old) if chance.random() < 0.3 else new
    if (roll := chance.random()) < 0.45:
        tensors[f"{LAYER}.comfy_quant"] = damaged(declared, chance)
    elif roll < 0.8:
        text = damaged({"format_version": "1.0", "layers": {LAYER: declared}}, chance)
        metadata["_quantization_metadata"] = text.decode(errors="replace")
    use(write(folder / "m.safetensors", tensors, metadata), chance)


def index(folder, chance):
    scale = f"{LAYER}.{chance.choice(['weight_scale_inv', 'weight_scale'])}"
    shards = {f"{LAYER}.weight": ("F8_E4M3", (32, 64)), scale: ("F32", (2, 4))}
    names = {name: f"model-{n:05}-of-00002.safetensors" for n, name in enumerate(shards, 1)}
    for name, tensor in shards.items():
        write(folder / names[name], {name: tensor})
    weights = {"num_bits": 8, "type": "float", "strategy": "block", "block_structure": [16, 16]}
    config = chance.choice(
        [
            {"quant_method": "fp8", "weight_block_size": [16, 16]},
            {"quant_method": "compressed-tensors", "config_groups": {"g": {"weights": weights}}},
        ]
    )
    documents = {
        "model.safetensors.index.json": {"metadata": {"total_size": 1}, "weight_map": names},
        "config.json": {"quantization_config": config},
    }
    victim = chance.choice(list(documents))
    for name, document in documents.items():
        clean = json.dumps(document).encode()
        (folder / name).write_bytes(damaged(document, chance) if name == victim else clean)
    use(folder, chance)


def _model(folder):
    names = (f"blocks.{n}.a.weight" for n in range(2))
    return wp.load(write(folder / "m.safetensors", dict.fromkeys(names, ("BF16", (32, 64)))))


def recipe(folder, chance):
    layers = {"blocks.0.a.weight": "int8", "*.1.*": "nvfp4"}
    document = {"version": 1, "format": "fp8", "effort": "best", "layers": layers}
    (folder / "r").write_bytes(damaged(document, chance, chance.choice([json.dumps, yaml.dump])))
    wp.save(wp.quantize(_model(folder), recipe=folder / "r"), dry_run=True)


def artefact(folder, chance):
    amax = {f"blocks.{n}.a.{k}_quantizer": [1.5] for n in range(2) for k in ("weight", "input")}
    config = {"disable_list": ["*.1"], "per_layer_dtype": {"blocks.(0|1)": "nvfp4", "*": "fp8"}}
    files = {"a": json.dumps({"amax_values": amax}).encode(), "c": yaml.dump(config).encode()}
    if chance.random() < 0.5:
        files["a"] = damaged({"amax_values": amax}, chance)
    else:
        files["c"] = damaged(config, chance, yaml.dump)
    for name, data in files.items():
        (folder / name).write_bytes(data)
    wp.save(wp.apply_amax(_model(folder), folder / "a", folder / "c"), dry_run=True)


TARGETS = [header, declaration, index, recipe, artefact]


def trial(target, seed, parent):
    """Whether the input was accepted."""
    folder = Path(parent) / "case" / "in"
    folder.mkdir(parents=True)
    try:
        target(folder, random.Random(seed))
    except wp.WeightpressError as error:
        assert error.message.text("cli").isprintable()
        return False
    finally:
        shutil.rmtree(folder.parent)
    return True


def main(seconds, seed=0):
    counts, faults = Counter(), set()
    with tempfile.TemporaryDirectory() as parent:
        while time.process_time() < seconds:
            for target in TARGETS:
                try:
                    counts["accepted" if trial(target, seed, parent) else "refused"] += 1
                except Exception as error:
                    counts["faults"] += 1
                    if (place := str(traceback.extract_tb(error.__traceback__)[-2:])) not in faults:
                        faults.add(place)
                        print(target.__name__, seed, traceback.format_exc(-3), flush=True)
            seed += 1
    print(dict(counts), f"up to seed {seed}")
    return bool(faults)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
