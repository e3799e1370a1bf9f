"""Runs a function on forked ranks that share a gloo group on loopback."""

import multiprocessing
import multiprocessing.connection
import os
import time

import torch

TIMEOUT_SECONDS = 600


def run_ranks(function, world_size, scratch):
    """Whether every rank succeeded, and what they printed: after a failure, only the rank that failed."""
    fork = multiprocessing.get_context("fork")
    logs = [scratch / f"rank-{rank}.log" for rank in range(world_size)]
    ranks = [
        fork.Process(target=_rank, args=(function, rank, world_size, scratch, log))
        for rank, log in enumerate(logs)
    ]
    for process, log in zip(ranks, logs, strict=True):
        log.touch()
        process.start()
    running = {process.sentinel: rank for rank, process in enumerate(ranks)}
    deadline = time.monotonic() + TIMEOUT_SECONDS
    try:
        while running:
            ended = multiprocessing.connection.wait(running, deadline - time.monotonic())
            if not ended:
                return False, f"ranks {list(running.values())} still ran after {TIMEOUT_SECONDS} s"
            for rank in map(running.pop, ended):
                ranks[rank].join()
            # One failure brings the others down with lost connections, so the oldest log tells the cause.
            if failed := [log for log, process in zip(logs, ranks, strict=True) if process.exitcode]:
                first = min(failed, key=lambda log: log.stat().st_mtime_ns)
                return False, f"{first.stem} failed:\n{first.read_text()}"
        return True, "".join(log.read_text() for log in logs)
    finally:
        for process in ranks:
            process.kill()
            process.join()


def _rank(function, rank, world_size, scratch, log):
    with log.open("w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    os.environ |= {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": str(world_size)}
    store = torch.distributed.FileStore(str(scratch / "rendezvous"), world_size)
    torch.distributed.init_process_group("gloo", store=store, rank=rank, world_size=world_size)
    function()
    torch.distributed.barrier()
