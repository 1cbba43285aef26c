"""Times the plan for the official Wan 2.2 template, on sparse files with its real headers."""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "support"))
from downloads import sparse_model
from official_templates import EXPERTS, FOLDER, WAN

PCS = [("RTX 3060", "32GB"), ("RTX 4060 Laptop", "16GB"), ("Apple M3", "24GB")]


def seconds(models: Path, gpu: str, ram: str) -> float:
    command = [sys.executable, "-m", "weightpress", "fit", str(FOLDER / f"{WAN}.json"), "--dry-run"]
    command += ["--models", str(models), "--gpu", gpu, "--ram", ram]
    started = time.perf_counter()
    subprocess.run(command, check=True, capture_output=True)
    return time.perf_counter() - started


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        models = Path(folder)
        files = {f"diffusion_models/{name}": "Wan2.x i2v" for name in EXPERTS}
        files["text_encoders/umt5_xxl_fp8_e4m3fn_scaled.safetensors"] = "umt5-xxl"
        for name, header in files.items():
            (models / name).parent.mkdir(exist_ok=True)
            sparse_model(models / name, header, "fp8")
        for gpu, ram in PCS:
            median = statistics.median(seconds(models, gpu, ram) for _ in range(3))
            print(f"{gpu}, {ram}: {median:.2f} s, with the start of Python")


if __name__ == "__main__":
    main()
