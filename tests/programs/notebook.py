"""Drives a real Jupyter kernel: runs a cell, interrupts it, and runs it again."""

import threading

import psutil
from jupyter_client.manager import KernelManager

manager = KernelManager(transport="ipc", ip="kernel")
manager.start_kernel()
client = manager.client()
client.start_channels()
client.wait_for_ready()


def cell(code, on_output=lambda message: None):
    return client.execute_interactive(code, timeout=60, output_hook=on_output)["content"]


def interrupt_soon(message):
    """Counts from the cell's own output, since a kernel ignores an interrupt between cells."""
    if message["msg_type"] == "stream" and "reading" in message["content"]["text"]:
        threading.Timer(0.5, manager.interrupt_kernel).start()


START = """
import threading, gymnasium as gym, pipeline as pl
from tests.toys import Counter, Trail
class Mine(Counter):
    def __init__(self):
        super().__init__()
        self.lock = threading.Lock()
gym.register("Mine-v0", entry_point="__main__:Mine")
pipe = pl.Pipeline("Mine-v0", lambda obs: obs[:, 0], horizon=2)
next(pipe)
"""
READ = "print('reading', flush=True)\nfor chunk in pipe: pass"
RESUME = "pipe.next(timeout=20); await anext(pipe); assert pipe.stats().restarts == 0"
try:
    kernel = psutil.Process(manager.provisioner.pid)
    assert cell(START)["status"] == "ok"
    for _ in range(3):
        assert cell(READ, interrupt_soon)["ename"] == "KeyboardInterrupt"
        assert cell(RESUME)["status"] == "ok"
    old = kernel.children(recursive=True)
    assert cell(START + "import gc; gc.collect()")["status"] == "ok"
    assert cell("pipe.close()")["status"] == "ok"
finally:
    manager.shutdown_kernel(now=True)
assert not psutil.wait_procs(old, timeout=5)[1]
