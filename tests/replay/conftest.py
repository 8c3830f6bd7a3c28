import pytest
import torch

from pipeline.replay import store
from pipeline.replay.device import DeviceTable


@pytest.fixture(params=["cpu", "cuda", "device tables on the cpu"])
def place(request, monkeypatch):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    if request.param in ("cpu", "cuda"):
        return request.param
    monkeypatch.setattr(store.Store, "_table", lambda s, *sizes: DeviceTable(*sizes, s.device))
    return "cpu"
