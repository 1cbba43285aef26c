"""Runs in ComfyUI's Python, and calls the functions of a script. Each line of stdin is a request.

Each reply also lists the warnings that ComfyUI logged, and the traceback of an error.
"""

import json
import logging
import os
import runpy
import sys
import traceback

import torch

sys.path[0] = os.getcwd()
import comfy.cli_args  # noqa: E402

comfy.cli_args.args.cpu = True
functions, complaints = runpy.run_path(sys.argv[1]), []
handler = logging.Handler(logging.WARNING)
handler.emit = lambda record: complaints.append(record.getMessage()[:500])
logging.getLogger().handlers = [handler]
for line in sys.stdin:
    function, *arguments = json.loads(line)
    complaints.clear()
    with torch.no_grad():
        try:
            result = functions[function](*arguments)
        except Exception:
            result = None
            complaints.append(traceback.format_exc())
    print("\nREPLY", json.dumps([result, complaints]), flush=True)
