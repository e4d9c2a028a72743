"""Runs PyPTO's own examples and system tests, unchanged, and prints the counts in docs/pypto.md.

python benchmarks/pypto_suite.py PATH/TO/A/CHECKOUT/OF/pypto
"""

import subprocess
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from os import cpu_count
from pathlib import Path
from xml.etree import ElementTree

LIMIT_S = 600


def execute(root: Path, chip: str, folder: str, *program: object) -> tuple[int, str]:
    command = [sys.executable, "-m", "cannsim_perf", "exec", "--no-plots", "--out", folder, "--set", f"chip={chip}"]
    try:
        done = subprocess.run([*command, *map(str, program)], cwd=root, capture_output=True, text=True, timeout=LIMIT_S)
    except subprocess.TimeoutExpired:
        return 1, f"takes over {LIMIT_S} s"
    return done.returncode, (done.stderr.strip().splitlines() or [""])[-1]


def example(root: Path, path: Path) -> tuple[str, str]:
    with tempfile.TemporaryDirectory() as folder:
        code, last_line = execute(root, "950PR", folder, path)
    return ("failed", last_line) if code else ("passed", "")


def system_test(root: Path, path: Path) -> tuple[str, str]:
    """Their conftest picks the tests by chip, so a file that mentions the 950 or has none for the 910B gets both."""
    ran, text = 0, path.read_text(encoding="utf-8")
    if "def test" not in text and "__main__" in text:
        return example(root, path)
    for chip in ("910B2", "950PR"):
        if ran and "950" not in text:
            break
        with tempfile.TemporaryDirectory() as folder:
            report = Path(folder, "junit.xml")
            pytest = ("-m", "pytest", "-x", "-p", "no:cacheprovider", f"--junitxml={report}", path)
            code, last_line = execute(root, chip, folder, *pytest)
            cases = list(ElementTree.parse(report).iter("testcase")) if report.exists() else []
        if code not in (0, 5):  # With 5, pytest has found no test for this chip.
            reasons = [each for case in cases for each in case if each.tag in ("failure", "error")]
            return "failed", (reasons[0].text or "").strip().splitlines()[-1] if reasons else last_line
        ran += sum(case.find("skipped") is None for case in cases)
    return "passed" if ran else "skipped by itself", ""


def main(root: Path) -> None:
    tests = [path for path in root.glob("python/tests/st/**/test_*.py") if "pypto_pro" not in path.parts]
    for title, run, paths in (
        ("examples", example, root.glob("examples/0[012]_*/**/*.py")),
        ("tests", system_test, tests),
    ):
        counts: Counter[str] = Counter()
        with ThreadPoolExecutor(cpu_count()) as pool:
            for path, running in [(path, pool.submit(run, root, path)) for path in sorted(paths)]:
                verdict, reason = running.result()
                counts[verdict] += 1
                if verdict != "passed":
                    print(f"  {path.relative_to(root)}: {verdict} {reason}", flush=True)
        print(f"{title}: {counts.total()} files;", ", ".join(f"{count} {verdict}" for verdict, count in counts.items()))


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]).absolute())
