import pytest

from pipeline.replay import store
from pipeline.replay.device import DeviceTable

CUDA = pytest.param("cuda", marks=pytest.mark.cuda)


@pytest.fixture(params=["cpu", CUDA, "device tables on the cpu"])
def place(request, monkeypatch):
    if request.param in ("cpu", "cuda"):
        return request.param
    monkeypatch.setattr(store.Store, "_table", lambda s, *sizes: DeviceTable(*sizes, s.device))
    return "cpu"
