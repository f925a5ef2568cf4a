"""Processes that join a gloo group on loopback once, and then run one test after another."""

import datetime
import gc
import multiprocessing.connection
import os
import socket
import traceback
import warnings
from unittest import mock

import probes
import pytest
import torch
import torch.distributed as dist

import fusedlm
from fusedlm import ulysses

PATIENCE = 120  # seconds
# Importing is most of the cost, so one process does it and the ranks are forks of that one.
PRELOADED = ["pytest", "torch.distributed.fsdp", "torch._dynamo.backends.debugging", "transformers.trainer", "peft"]
PRELOADED += [f"transformers.models.{name}.modeling_{name}" for name in ("llama", "qwen2", "gpt2", "bert")]
ENVIRONMENT = {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}  # a process that has touched CUDA cannot be forked
LOOPBACK = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))


def _serve(rank, size, rendezvous, pipe):
    gc.freeze()  # or each collection would walk, and so copy, everything that was imported
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size), LOCAL_WORLD_SIZE=str(size))
    os.environ.update(MASTER_ADDR="127.0.0.1", GLOO_SOCKET_IFNAME=LOOPBACK)
    warnings.simplefilter("error", fusedlm.FallbackWarning)
    timeout = datetime.timedelta(seconds=PATIENCE)
    dist.init_process_group("gloo", f"file://{rendezvous}", timeout, size, rank)
    for function, args in iter(pipe.recv, None):
        torch.manual_seed(0)
        try:
            with probes.remembered():
                pipe.send((function(*args), None))
        except BaseException:  # pytest's failures are not Exceptions
            pipe.send((None, f"rank {rank}: {traceback.format_exc()}"))
        ulysses.set_ulysses_sequence_parallel_group(None)


class Ranks:
    def __init__(self, size, folders, start_method="forkserver"):
        self.size, self.folders, self.start_method = size, folders, start_method
        self.processes, self.pipes = [], []

    def _start(self):
        context = multiprocessing.get_context(self.start_method)
        context.set_forkserver_preload(PRELOADED)
        rendezvous = self.folders.mktemp("ranks") / "rendezvous"
        for rank in range(self.size):
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(rank, self.size, rendezvous, theirs), daemon=True)
            with mock.patch.dict(os.environ, ENVIRONMENT):
                process.start()
            self.processes.append(process)
            self.pipes.append(ours)

    def stop(self):
        for process in self.processes:
            process.kill()
            process.join()
        self.processes, self.pipes = [], []

    def run(self, function, *args):
        """Calls a module-level function on every rank, and returns the results in rank order."""
        if not self.processes:
            self._start()
        for pipe in self.pipes:
            pipe.send((function, args))
        results = {}
        while waiting := [pipe for pipe in self.pipes if pipe not in results]:
            ready = multiprocessing.connection.wait(waiting, PATIENCE)
            result, failure = ready[0].recv() if ready else (None, f"{len(waiting)} ranks hang")
            if failure:
                self.stop()  # the others may be waiting in a collective
                pytest.fail(failure, pytrace=False)
            results[ready[0]] = result
        return [results[pipe] for pipe in self.pipes]
