"""Writes core/loaders/known_models.json, from what a ComfyUI makes of each header of the fixtures.

python tests/host/make_table.py COMFYUI [PYTHON]
"""

import json
import sys
from collections import defaultdict
from pathlib import Path

from weightpress.core.architectures.layers import detector_reads
from weightpress.core.disk.tensors import FilledTensor
from weightpress.core.loaders import known_models as table
from weightpress.core.loaders.host_process import host_in
from weightpress.core.weights.weights import Stored

TABLE = Path(__file__).parents[2] / "core" / "loaders" / "known_models.json"
PRECEDENCE = [table.UNSCALED, "router", "table", "experts", "linear", table.UNUSED]
"""Where the tensors of one kind differ, the earliest of these stands for all of them."""


def seen_in(host, headers):
    """The table, as it is stored."""
    entries = {}
    for name, header in headers.items():
        weights = {
            key: Stored.plain(key, FilledTensor(dtype, tuple(shape), b"\0"))
            for key, (dtype, shape) in header["tensors"].items()
        }
        model = host.model(weights, header["metadata"], None)
        assert model and not model.outcome["error"] and not model.outcome["misshapen"], name
        shapes = {key: weight.shape for key, weight in weights.items()}
        survey, node = model.survey, model.identity.node
        layers = roles_by_kind(survey, shapes)
        entry = entries.setdefault(
            (node, str(layers)),
            {"node": node, "models": {}, "any_size": False, "widths_read": [], "layers": layers},
        )
        roles = {kind: role for role, kinds in layers.items() for kind in kinds.split()}
        needed = table.needed_layers(table.layer_kinds(shapes), roles)
        steps = table.steps_of(needed)
        if "steps" in entry:
            steps &= set(entry["steps"].split())
        entry["steps"] = " ".join(sorted(steps))
        entry["gaps"] = " ".join(sorted({*entry.get("gaps", "").split(), *table.gaps_in(needed)}))
        # A loader that ignores scales is refused only at the sizes that it is known to open.
        entry["any_size"] = node in ("UNETLoader", "CheckpointLoaderSimple")
        models = entry["models"].setdefault(table.signature_of(shapes), [])
        models[:] = sorted({*models, model.identity.model})
        widths = (key for key in survey.widths_read if key in survey.roles)
        widths = {table.short_names(shapes)[key] for key in widths if not detector_reads(key)}
        entry["widths_read"] = sorted({*entry["widths_read"], *widths})
    return {"comfyui": host.abilities["release"], "entries": list(entries.values())}


def roles_by_kind(survey, shapes):
    seen = defaultdict(list)
    for name, kind in table.layer_kinds(shapes).items():
        role = survey.roles.get(name, table.UNUSED if name in survey.unused else table.UNSCALED)
        seen[kind].append(role)
    kinds = defaultdict(list)
    for kind in sorted(seen):
        kinds[min(seen[kind], key=PRECEDENCE.index)].append(kind)
    return {role: " ".join(names) for role, names in sorted(kinds.items())}


def as_text(document):
    """One entry a line."""
    entries = ",\n".join(map(json.dumps, document["entries"]))
    return f'{{"comfyui": {json.dumps(document["comfyui"])}, "entries": [\n{entries}\n]}}\n'


if __name__ == "__main__":
    sys.path.append(str(Path(__file__).parents[1] / "support"))
    from headers import headers

    folder, python = [*sys.argv[1:], None][:2]
    with host_in(Path(folder).absolute(), python) as host:
        TABLE.write_text(as_text(seen_in(host, headers())))
