"""A real SLURM of two nodes, both on this machine, in a network namespace that has only loopback.

It needs root. The nodes also get a /dev/shm of their own. MPICH names its shared memory after the
job's number, and every private SLURM counts from 1, so its ranks would otherwise meet those of
another, or what an earlier one left behind.
"""

import os
import shutil
import socket
import subprocess
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

PROGRAMS = ("slurmctld", "slurmd", "sbatch", "munged", "ip", "mount", "unshare", "nsenter")
PATIENCE = 300  # Seconds. Only a hang should take this long.


def missing():
    """Return what this machine lacks for it."""
    return [name for name in PROGRAMS if not shutil.which(name)] + ["root"] * (os.geteuid() != 0)


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "it did not get there"
        time.sleep(0.2)


class Slurm:
    def __init__(self, namespace, folder):
        self._enter = ["nsenter", f"--target={namespace}", "--net", "--mount"]
        crowded = {
            "MPIR_CVAR_ENABLE_HEAVY_YIELD": "1"
        }  # The nodes have more cores than the machine may have.
        self._environment = os.environ | crowded | {"SLURM_CONF": str(folder / "slurm.conf")}

    def start(self, *words, cwd="/", env=None, **options):
        options = {
            "stdout": subprocess.PIPE,
            "stderr": subprocess.PIPE,
            "stdin": subprocess.DEVNULL,
        } | options
        command = [*self._enter, "--", "env", f"--chdir={cwd}", *map(str, words)]
        return subprocess.Popen(command, env=self._environment | (env or {}), text=True, **options)

    def run(self, *words, **options):
        process = self.start(*words, **options)
        output, errors = process.communicate(timeout=PATIENCE)
        return subprocess.CompletedProcess(words, process.returncode, output, errors)

    def queue(self):
        return self.run("squeue", "--noheader", "--format=%i").stdout.split()

    def finish(self, job):
        """Wait for a job, and return its record."""
        wait_until(lambda: job not in self.queue())
        return dict(
            word.split("=", 1)
            for word in self.run("scontrol", "show", "job", job).stdout.split()
            if "=" in word
        )


def _configuration(folder):
    host = socket.gethostname().partition(".")[0]
    settings = {
        "ClusterName": "gpmpi",
        "SlurmctldHost": f"{host}(127.0.0.1)",
        "AuthInfo": f"socket={folder}/munge,cred_expire=5",  # A requeued job waits that long.
        "StateSaveLocation": folder,
        "SlurmctldPidFile": folder / "controller.pid",
        "SlurmdSpoolDir": folder / "%n",
        "SlurmdPidFile": folder / "%n.pid",
        "ProctrackType": "proctrack/linuxproc",
        "SelectType": "select/cons_tres",
        "SlurmdParameters": "config_overrides",
        "SchedulerParameters": "batch_sched_delay=0,sched_interval=1",
        "KillOnBadExit": 1,  # As at many sites.
        "OverTimeLimit": "UNLIMITED",  # So that a busy machine cannot run a job out of time.
        "MailProg": shutil.which("true"),
    }
    nodes = [
        f"NodeName=n{k} NodeHostname={host} NodeAddr=127.0.0.1 Port={7000 + k} "
        "CPUs=2 RealMemory=8000"
        for k in (1, 2)
    ]
    return "\n".join(
        [
            *(f"{k}={v}" for k, v in settings.items()),
            *nodes,
            "PartitionName=all Nodes=ALL Default=YES\n",
        ]
    )


@contextmanager
def private_slurm():
    with ExitStack() as stack:

        def keep(process):
            stack.callback(process.wait)
            stack.callback(process.terminate)
            return process

        (folder := Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="slurm")))).chmod(
            0o755
        )
        (folder / "slurm.conf").write_text(_configuration(folder))
        steps = (
            "ip link set lo up",
            # getaddrinfo answers nothing while 127.0.0.1 is the only address.
            "ip address add 127.0.0.2/8 dev lo",
            "mount -t tmpfs tmpfs /dev/shm",
            "echo ready",
            "exec cat",
        )
        unshared = ["unshare", "--net", "--mount", "sh", "-c", " && ".join(steps)]
        holder = keep(subprocess.Popen(unshared, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
        assert holder.stdout.readline() == b"ready\n"
        slurm, log = Slurm(holder.pid, folder), stack.enter_context((folder / "log").open("w"))
        (folder / "key").write_bytes(os.urandom(128))
        (folder / "key").chmod(0o600)
        files = (f"--{name}-file={folder}/{name}" for name in ("key", "pid", "seed"))
        keep(
            slurm.start(
                "munged",
                "--foreground",
                "--force",
                f"--socket={folder}/munge",
                *files,
                stdout=log,
                stderr=log,
            )
        )
        wait_until((folder / "munge").exists)
        for daemon in (
            ["slurmctld", "-D"],
            ["slurmd", "-D", "-N", "n1"],
            ["slurmd", "-D", "-N", "n2"],
        ):
            keep(slurm.start(*daemon, stdout=log, stderr=log))
        try:
            wait_until(
                lambda: slurm.run("sinfo", "--noheader", "--format=%t %D").stdout == "idle 2\n"
            )
            yield slurm
        finally:
            slurm.run("scancel", "--me")
            print((folder / "log").read_text()[-3000:])
            wait_until(lambda: not slurm.queue())
