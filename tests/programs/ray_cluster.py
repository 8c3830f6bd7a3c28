"""A two-node Ray cluster that loses a node. Start it only through tests/offline."""

import os
from itertools import islice

import psutil
import ray
from ray.cluster_utils import Cluster

import pipeline as pl
from tests.helpers import alive, digest, eventually
from tests.toys import Counter, Sampler, Trail

assert list(psutil.net_if_addrs()) == ["lo"]
key = os.environ.pop("PIPELINE_KEY")  # the nodes get it from the launcher, or not at all
cluster = Cluster(initialize_head=True, head_node_args={"num_cpus": 1, "include_dashboard": False})
try:
    doomed = cluster.add_node(num_cpus=2)
    ray.init(address=cluster.address)
    os.environ["PIPELINE_KEY"] = key

    spec = pl.Spec("CartPole-v1", Sampler(), enrich=pl.GAE(), enrichers=1, total_steps=5000)
    with pl.Pipeline(spec) as here, pl.Pipeline(spec, launcher="ray") as there:
        assert there.endpoint.startswith("tcp://127.0.0.1:")
        assert digest(here) == digest(there)

    with pl.Pipeline(Counter, workers=3, horizon=4, launcher="ray") as pipe:
        trail = Trail()
        for chunk in islice(pipe, 30):
            trail.check(chunk)
        eventually(lambda: not ray.available_resources().get("CPU"))
        cluster.remove_node(doomed, allow_graceful=False)
        cluster.add_node(num_cpus=2)

        def replacements_deliver():
            trail.check(pipe.next(timeout=90))
            return sum(map(len, trail.lives.values())) == 5 * 8

        eventually(replacements_deliver, 90)
        assert pipe.stats().restarts == 2
        workers = [psutil.Process(pid) for pid in pipe.stats().worker_pids]
        assert not any(worker.net_connections("tcp") for worker in workers)  # they are near
    eventually(lambda: not any(map(alive, workers)) and ray.available_resources().get("CPU") == 3)
    print("carried on")
finally:
    ray.shutdown()
    cluster.shutdown()
