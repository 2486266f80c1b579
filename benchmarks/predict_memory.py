"""Peak memory of `afield predict` on more and more files (Linux).

python benchmarks/predict_memory.py RUN
"""

import os
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from PIL import Image

if __name__ == "__main__":
    for count in (1_000, 100_000):
        with TemporaryDirectory() as name:
            images = Path(name, "images")
            images.mkdir()
            for number in range(count):
                Image.new("L", (32, 32), number % 256).save(images / f"{number}.png")
            command = ["-m", "afield", "predict", sys.argv[1], images, f"--output={name}/out.csv"]
            process = subprocess.Popen([sys.executable, *command], stderr=subprocess.DEVNULL)
            _, status, usage = os.wait4(process.pid, 0)
            assert status == 0
            print(f"{count:,} files: {usage.ru_maxrss / 1024:.0f} MiB")
