"""What other programs take for like work. A peer that is not installed gives None."""

import os
import shutil
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

from measure import Cost, process_cost

_PEERS = Path(__file__).absolute().with_name("peers")
_PLATFORM = """<?xml version="1.0"?>
<!DOCTYPE platform SYSTEM "https://simgrid.org/simgrid.dtd">
<platform version="4.1">
  <cluster id="c" prefix="n" suffix="" radical="0-255" speed="1Gf" bw="25GBps" lat="1us" sharing_policy="SPLITDUPLEX"/>
</platform>
"""
_PRODUCT = """
import time, numpy as np
a, b = np.random.default_rng(0).random((2, 4096, 4096), np.float32)
start = time.process_time()
a @ b.T
print(time.process_time() - start)
"""


def numpy_product_s() -> float:
    """The product alone, without start-up."""
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
    return sorted(float(subprocess.check_output([sys.executable, "-c", _PRODUCT], env=environment)) for _ in range(3))[
        1
    ]


def scalesim() -> Cost | None:
    """It needs an older NumPy, so SCALESIM_PYTHON may name the Python of another environment."""
    python = os.environ.get("SCALESIM_PYTHON") or (sys.executable if find_spec("scalesim") else None)
    return process_cost([python, str(_PEERS / "scalesim_gemm.py")], repeats=1) if python else None


def smpi() -> Cost | None:
    if not shutil.which("smpicc"):
        return None
    with tempfile.TemporaryDirectory() as folder:
        program, platform = Path(folder, "ring"), Path(folder, "platform.xml")
        platform.write_text(_PLATFORM, encoding="utf-8")
        subprocess.run(["smpicc", "-O2", _PEERS / "ring.c", "-o", program], check=True)
        options = ("smpi/simulate-computation:no", "network/model:CM02", "network/crosstraffic:0")
        command = ["smpirun", "-np", "256", "-platform", str(platform), *(f"--cfg={each}" for each in options)]
        return process_cost([*command, str(program)])
