"""Adds a line to ``node_runs.txt`` each time that one of the pack's nodes has run to its end."""

import functools
from pathlib import Path

import folder_paths
import server

import nodes


def logged(function, name):
    @functools.wraps(function)
    def run(*arguments, **inputs):
        result = function(*arguments, **inputs)
        with Path(folder_paths.base_path, "node_runs.txt").open("a") as log:
            print(name, file=log)
        return result

    return run


@functools.cache
def watch_nodes():
    ours = {
        name: (node, getattr(node, node.FUNCTION))
        for name, node in nodes.NODE_CLASS_MAPPINGS.items()
        if getattr(node, "CATEGORY", None) == "weightpress"
    }
    for name, (node, function) in ours.items():
        setattr(node, node.FUNCTION, logged(function, name))


def on_prompt(request):
    """The pack may be loaded after this module, so its nodes are looked up at the first prompt."""
    watch_nodes()
    return request


server.PromptServer.instance.add_on_prompt_handler(on_prompt)
