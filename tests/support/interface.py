"""Prints the public interface of the weightpress that is installed, as JSON.

Each ``interface.json`` in ``fixtures/released`` is its output for one release.
"""

import argparse
import contextlib
import inspect
import json
import tempfile
from pathlib import Path
from unittest import mock

from fake_host import node_definitions
from helpers import block_model, write

import weightpress as wp
from weightpress.cli import main

COMMANDS = "quantize dequantize apply-amax convert inspect compare demo"


def nodes():
    found = {}
    for name, node in node_definitions().items():
        inputs = [
            [section, key, kind, options.get("default")]
            for section in ("required", "optional")
            for key, (kind, options) in node["input"].get(section, {}).items()
        ]
        outputs = list(map(list, zip(node["output_name"], node["output"], strict=True)))
        found[name] = {"inputs": inputs, "outputs": outputs}
    return found


def flags(command):
    """For each flag or positional argument, its choices and whether it takes a value."""
    parse = mock.patch.object(
        argparse.ArgumentParser, "parse_known_args", autospec=True, side_effect=SystemExit
    )
    with parse as called, contextlib.suppress(SystemExit):
        main([command])
    actions = called.call_args.args[0]._subparsers._group_actions[0].choices[command]._actions
    return {
        spelling: [list(action.choices or ()), action.nargs != 0]
        for action in actions
        for spelling in action.option_strings or [action.dest]
    }


def signatures():
    public = {name: getattr(wp, name) for name in wp.__all__}
    opaque = ("Calibration", "Checkpoint", "Report")  # Users get these, and never construct them.
    callables = {name: value for name, value in public.items() if name not in opaque}
    callables["Calibration.save"] = wp.Calibration.save
    return {
        name: [
            [one.name, one.kind.name, repr(one.default)]
            for one in inspect.signature(value).parameters.values()
        ]
        for name, value in callables.items()
    }


def keys_of(document, prefix=""):
    """The keys of a document, and those of the objects and the first list items within it."""
    found = []
    for key, value in document.items():
        inner = value[0] if isinstance(value, list) and value else value
        found.append(prefix + key)
        if isinstance(inner, dict) and key not in ("metadata", "formats"):
            found += keys_of(inner, f"{prefix}{key}.")
    return found


def json_keys():
    with tempfile.TemporaryDirectory() as folder:
        model = wp.load(write(Path(folder) / "m.safetensors", block_model()))
        report = wp.save(wp.quantize(model))
        shards = wp.save(model, Path(folder) / "shards", shard_size="200kB").output
        documents = {
            "report": report,
            "inspect": wp.inspect(shards, gpu="4090"),
            "compare": wp.compare(model, wp.load(report.output)),
        }
        return {name: keys_of(document.to_dict()) for name, document in documents.items()}


def interface():
    return {
        "nodes": nodes(),
        "flags": {command: flags(command) for command in COMMANDS.split()},
        "functions": signatures(),
        "json": json_keys(),
    }


if __name__ == "__main__":
    print(json.dumps(interface()))
