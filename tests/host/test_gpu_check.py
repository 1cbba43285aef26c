"""The check of the GPU, in a real server. The same code runs there on the CPU."""

import pytest
from comfy_server import serve


@pytest.mark.ci
def test_a_format_that_fails_its_check_is_no_longer_recommended(tmp_path):
    with serve("COMFYUI_ROOT", tmp_path) as server:
        load = {"ckpt_name": f"diffusion_models/{server.make('flux').name}"}

        def checked(fault):
            server.run(fault=("ProbeBreakInt8", {"fault": fault}))
            nodes = {"load": ("LoadCheckpointFP8", load)}
            nodes["check"] = "WeightpressCheckGpu", {"checkpoint": ["load", 0]}
            lines = server.run(**nodes)["check"]["text"][0].splitlines()[1:]
            request = {"load": load, "quantize": {"format": "recommended"}}
            table = server.call("/weightpress/advice", request)
            rows = {row["format"]: row for row in table["rows"]}
            return dict(line.split(None, 1) for line in lines), rows["int8-convrot"]

        results, row = checked("none")
        assert len(results) >= 7 and all("times the speed" in text for text in results.values())
        assert "measured" in row["speed"] and row["recommended"]
        for fault, words in ("wrong", "% wrong"), ("raises", "raises RuntimeError"):
            results, row = checked(fault)
            assert words in results["int8-convrot"] and "times" in results["fp8"]
            assert row["speed"] == "fails" and not row["recommended"]
