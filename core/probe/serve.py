"""The probe in a process of its own. It reads requests and writes replies, a line of JSON each."""

from __future__ import annotations

import json
import os
import sys


def serve() -> None:
    # ComfyUI and its libraries print to stdout, so the replies get a descriptor of their own.
    replies = os.fdopen(os.dup(1), "w", encoding="ascii")
    os.dup2(2, 1)

    import comfy.cli_args

    comfy.cli_args.args.cpu = True  # This must come before ComfyUI's other modules are imported.
    import comfy.sd

    print(json.dumps({"result": "ready"}), file=replies, flush=True)
    probe = None
    for line in sys.stdin:
        method, *arguments = json.loads(line)
        try:
            from .asking import Probe

            probe = probe or Probe()
            reply = {"result": getattr(probe, method)(*arguments)}
        except Exception as error:
            reply = {"error": f"{type(error).__name__}: {error}"}
        print(json.dumps(reply), file=replies, flush=True)
