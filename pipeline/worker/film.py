"""Filming an evaluation's first environment."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.data.schema import Columns
from pipeline.wire.messages import VIDEO
from pipeline.worker.envs.base import Envs

#: A palette for each picture, as one for the whole film would need them all in memory.
_PALETTES = "split[a][b];[a]palettegen=stats_mode=single[p];[b][p]paletteuse=new=1"
_GIF = {"codec": "gif", "pixelformat": "pal8", "output_params": ["-vf", _PALETTES, "-f", "gif"]}
_OPTIONS: dict[str, dict[str, Any]] = {
    ".mp4": {"macro_block_size": 2},
    ".gif": {"macro_block_size": 1, "quality": None, **_GIF},
}


@contextmanager
def filming(envs: Envs, suffix: str, result: Columns) -> Iterator[Callable[[], None]]:
    """Yields a call that adds a picture. The file's bytes travel to the learner as a column.

    If the environment was not built to give pictures, there is no such column.
    """
    if not suffix:
        yield lambda: None
        return
    import imageio.v2 as imageio

    fps = getattr(envs.envs[0], "metadata", {}).get("render_fps") or 30
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "film.mp4")  # by that name, imageio gives either kind to ffmpeg
        with imageio.get_writer(path, fps=fps, **_OPTIONS[suffix]) as writer:

            def film() -> None:
                if isinstance(picture := _render(envs), np.ndarray):
                    writer.append_data(picture)

            yield film
        if path.exists():
            result[VIDEO] = np.fromfile(path, np.uint8)


def _render(envs: Envs) -> Any:
    meant = getattr(envs.envs[0], "render_mode", None) == "rgb_array"
    with nullcontext() if meant else suppress(Exception), envs.pulse:
        return envs.render()
