import json
import os
import socket
import subprocess
import sys

import on_devices
import tiny


def start(devices, *arguments):
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices)}
    environment = {name: value for name, value in environment.items() if not name.lower().endswith("_proxy")}
    command = [sys.executable, on_devices.__file__, *arguments]
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def output_of(process):
    try:
        out, err = process.communicate(timeout=400)
    finally:
        process.kill()
    assert process.returncode == 0, err
    return out


def test_four_devices_give_the_tokens_of_one_and_gather_nothing():
    output_of(start(4))


def test_two_processes_decode_each_example_once_and_agree_with_one():
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    processes = [start(1, address, str(index)) for index in range(2)]
    try:
        counts, results = zip(*(json.loads(output_of(one).splitlines()[-1]) for one in processes), strict=True)
    finally:
        processes[1].kill()
    expected = on_devices.evaluator(on_devices.INPUTS[:7])(tiny.model())
    assert counts == ([5, 4], [2, 3])
    assert results == ([[expected.hypotheses, expected["chrf"]]] * 2,) * 2
