"""Start processes with torchrun on loopback. As a program, this is one of them: it runs the checks of some modules.

A check is a function `check_*(device)`, which all ranks call together. It should assert only after its last
collective, so that a failure leaves the ranks in step for the next one.
"""

import datetime
import importlib
import os
import subprocess
import sys
import traceback
from pathlib import Path

import torch
import torch.distributed as dist
from filelock import FileLock

ROOT = Path(__file__).parents[2]
COLLECTIVE_TIMEOUT, RUN_TIMEOUT = datetime.timedelta(seconds=60), 400


def torchrun(ranks, *arguments):
    """The exit status and the output of a run, which is ended if it hangs."""
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    settings = {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1"}
    settings["PYTHONPATH"] = os.pathsep.join([str(ROOT), str(ROOT / "kernels"), *sys.path])
    with subprocess.Popen(
        [*command, f"--nproc-per-node={ranks}", *map(str, arguments)],
        env=os.environ | settings,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as process:
        try:
            output = process.communicate(timeout=RUN_TIMEOUT)[0]
        except subprocess.TimeoutExpired:
            process.terminate()  # which torchrun passes on to its workers
            output = f"{process.communicate()[0]}\nno end after {RUN_TIMEOUT} seconds"
    return process.returncode, output


def checks_in(module):
    names = vars(importlib.import_module(f"tests.distributed.{module}"))
    return {f"{module}.{name.removeprefix('check_')}": names[name] for name in names if name.startswith("check_")}


def failures(check, folder, ranks, backend, device, modules):
    """What went wrong in a check on any rank. The first test process to ask runs all the checks, for all."""
    folder.mkdir(exist_ok=True)
    log = folder / "log"
    with FileLock(folder / "lock"):
        if not log.exists():
            log.write_text(torchrun(ranks, "-m", "tests.distributed.launch", folder, backend, device, *modules)[1])
    reports = [folder / f"{check}.{rank}" for rank in range(ranks)]
    if not all(report.exists() for report in reports):
        return [f"the processes ended before this check did:\n{log.read_text()}"]
    return [f"rank {rank}: {text}" for rank, report in enumerate(reports) if (text := report.read_text())]


def main(folder, backend, device, *modules):
    if device == "cuda":
        torch.cuda.set_device(0)
    dist.init_process_group(backend, timeout=COLLECTIVE_TIMEOUT)
    for module in modules:
        for name, check in checks_in(module).items():
            torch.manual_seed(0)
            try:
                check(device)
                report = ""
            except BaseException:  # pytest's failures are no Exceptions
                report = traceback.format_exc()
            Path(folder, f"{name}.{dist.get_rank()}").write_text(report)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
