"""Clients that run as programs of their own, each installed on first use and apart from the others.

boto3 would change how it transfers if it could import awscrt. Each program takes a bucket, finds the endpoint and the
keys in the environment, checks what it reads back, and prints a summary that is the same on any correct S3.
"""

from __future__ import annotations

import os
import subprocess
import sys
from pathlib import Path

from .. import Target, command_env

HERE = Path(__file__).parent
TOOLS = Path(sys.prefix).parent
PIP = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target"]
NPM = ["npm", "install", "--silent", "--no-audit", "--no-fund", "--prefix"]
PROGRAMS = {
    "javascript.cjs": ["@aws-sdk/client-s3@3.1193.0", "@aws-sdk/lib-storage@3.1193.0"],
    "crt.py": ["awscrt==0.38.0"],
    "torch_connector.py": ["s3torchconnectorclient==1.5.0"],
    # The last one has hadoop-aws and the Java SDK.
    "spark.py": ["pyspark==3.5.3", "py4j==0.10.9.7", "sagemaker-pyspark==1.4.5"],
}
# These need a store of their own.
SPECIAL = {"delta_appends.py": ["deltalake==0.25.5"]}


def install(program: str) -> Path:
    home, packages = TOOLS / Path(program).stem, (PROGRAMS | SPECIAL)[program]
    stamp = home / "installed"
    if not stamp.exists() or stamp.read_text() != " ".join(packages):
        installer = [*PIP, str(home), "--upgrade"] if program.endswith(".py") else [*NPM, str(home)]
        subprocess.run([*installer, *packages], check=True)
        stamp.write_text(" ".join(packages))
    return home


def run(program: str, target: Target, home: Path) -> str:
    packages = install(program)
    env = command_env(target, home) | {"PYTHONPATH": str(packages), "NODE_PATH": str(packages / "node_modules")}
    env |= {name: os.environ[name] for name in ["JAVA_HOME"] if name in os.environ}
    argv = [sys.executable if program.endswith(".py") else "node", str(HERE / program), target.bucket]
    done = subprocess.run(argv, env=env, cwd=home, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr[-4000:]
    return done.stdout
