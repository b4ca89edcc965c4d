"""Runs `lorakeet` commands, and makes the files that they need."""

import os
import subprocess
import sys
from pathlib import Path

import psutil
from click.testing import CliRunner

from lorakeet.cli import main
from scripts.server import LORAKEET


def run(*arguments, **options):
    return CliRunner().invoke(main, list(map(str, arguments)), **options)


def failure(*arguments):
    """The one line with which a real process gives up."""
    done = subprocess.run([*LORAKEET, *map(str, arguments)], capture_output=True, text=True, timeout=120)
    (line,) = [line for line in (done.stdout + done.stderr).splitlines() if " INFO " not in line]
    assert done.returncode == 1
    return line


def in_bash(script, **variables):
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    environment = os.environ | {"PATH": path, "no_proxy": "127.0.0.1"} | variables
    return subprocess.run(["bash", "-c", script], env=environment, capture_output=True, text=True, check=True).stdout


def try_suggested_command(server):
    """Returns what the command prints with which the server's start-up ended."""
    return in_bash(server.wait_for(r"Try: (.*)\n")[1])


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def certificate(folder, name, address="127.0.0.1", dns_name=None):
    """A self-signed one, and its key."""
    subject = f"DNS:{dns_name}" if dns_name else f"IP:{address}"
    cert, key = folder / f"{name}.pem", folder / f"{name}.key"
    command = [
        "openssl",
        "req",
        "-x509",
        "-newkey",
        "ec",
        "-pkeyopt",
        "ec_paramgen_curve:P-256",
        "-nodes",
        "-days",
        "2",
    ]
    command += ["-subj", f"/CN={name}", "-addext", f"subjectAltName={subject}", "-keyout", key, "-out", cert]
    subprocess.run(command, check=True, capture_output=True)
    return cert, key
