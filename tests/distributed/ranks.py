"""A few gloo processes on loopback, started once and given one case after another."""

import multiprocessing
import os
import sys
import traceback
from contextlib import suppress
from datetime import timedelta
from multiprocessing.connection import wait

import pytest
import torch
import torch.distributed as dist

# Only a hang gets near this.
_PATIENCE = timedelta(seconds=180)


def _serve(rank, size, store, pipe):
    os.environ |= {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": str(size)}
    os.environ |= {"LOCAL_WORLD_SIZE": str(size), "MASTER_ADDR": "127.0.0.1"}
    os.environ["OMP_NUM_THREADS"] = "1"
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    # With more ranks than cores, gloo's threads would preempt a rank and then spin on its lock.
    with suppress(AttributeError, OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", _PATIENCE, world_size=size, rank=rank)
    while True:
        function, args = pipe.recv()
        try:
            function(*args)
        except (Exception, pytest.fail.Exception):
            pipe.send(f"On rank {rank}:\n{traceback.format_exc()}")
        else:
            pipe.send(None)


class Ranks:
    def __init__(self, size, folders):
        self._size, self._folders = size, folders
        self._processes, self._pipes = [], []

    def run(self, function, *args):
        """Calls `function(*args)` on every rank, and fails if it fails or hangs on any."""
        if not self._processes:
            self._start()
        for pipe in self._pipes:
            pipe.send((function, args))
        waiting = list(self._pipes)
        try:
            while waiting:
                ready = wait(waiting, _PATIENCE.total_seconds())
                failure = ready[0].recv() if ready else "A rank hangs."
                if failure:
                    pytest.fail(failure, pytrace=False)
                waiting.remove(ready[0])
        finally:
            if waiting:  # the others may be stuck in a collective
                self.stop()

    def _start(self):
        # A fork server pays for the imports once, and has no threads, unlike pytest's process.
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["tests.distributed.preload"])
        store = self._folders.mktemp("ranks") / "store"
        for rank in range(self._size):
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(rank, self._size, store, theirs))
            process.start()
            theirs.close()
            self._processes.append(process)
            self._pipes.append(ours)

    def stop(self):
        for process in self._processes:
            process.kill()
            process.join()
        self._processes, self._pipes = [], []
