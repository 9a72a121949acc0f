import resource

import psutil
import tiny

from decodax.runtime.engine import memory
from decodax.runtime.engine.devices import replicas
from decodax.runtime.models.stacks import as_model


def test_what_the_process_has_mapped_counts_against_its_limit(monkeypatch):
    [replica] = replicas(as_model(tiny.model()), None)
    limit = psutil.Process().memory_info().vms + 10**8
    limits = {resource.RLIMIT_AS: limit}
    monkeypatch.setattr(resource, "getrlimit", lambda kind: (limits.get(kind, resource.RLIM_INFINITY), None))
    assert 0 < memory.free_bytes(replica) < 2 * 10**8


def test_what_a_device_holds_counts_against_its_memory(monkeypatch):
    [replica] = replicas(as_model(tiny.model()), None)
    [device] = replica.model.arrays[0].devices()
    monkeypatch.setattr(type(device), "memory_stats", lambda _: {"bytes_limit": 30 * 10**9, "bytes_in_use": 29 * 10**9})
    assert memory.free_bytes(replica) == 1e9
