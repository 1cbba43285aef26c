"""Writing several outputs of one input side by side, so that it is read from the disk only once."""

from __future__ import annotations

import time
from collections.abc import Sequence
from contextlib import ExitStack

from ..model.encoded import benefits_from_gpu
from ..model.workers import Pool
from ..output.files import Output
from ..output.replacing import check_output
from .findings import finished_report
from .report import Report
from .save import SaveOptions, commit, staging_for
from .stream import stream_with_origin


def write_together(outputs: Sequence[Output], options: SaveOptions) -> list[Report]:
    """Each output must be a single file of weights. They get their names only when all are done."""
    started = time.perf_counter()
    total = sum(output.tensor_bytes for output in outputs)
    searching = all(benefits_from_gpu(output.layout.plan.weights.values()) for output in outputs)
    pool = Pool(options.backend, total, options.progress, searching)
    with ExitStack() as stack:
        areas = [stack.enter_context(staging_for(output)) for output in outputs]
        with ExitStack() as open_files:
            sinks = []
            for output, area in zip(outputs, areas, strict=True):
                check_output(output, options.overwrite)
                area.make_room(output.size)
                sinks.append(open_files.enter_context(area.create(output.files[0].path)))
            measured = stream_with_origin(
                [o.files[0] for o in outputs], [o.layout.plan for o in outputs], sinks, pool
            )
        for output, area in zip(outputs, areas, strict=True):
            (file,) = output.files
            output.layout.destination.kind.verify(area.path_of(file.path), file.path, file.header)
            commit(output, area, pool, options.overwrite)
    pairs = zip(outputs, measured, strict=True)
    return [finished_report(output, figures, pool, started) for output, figures in pairs]
