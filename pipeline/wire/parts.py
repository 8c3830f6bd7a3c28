"""Turning an answer back into the part that a worker made."""

import logging

import numpy as np

from pipeline.data.part import Part
from pipeline.data.spec import Spec
from pipeline.wire.layout import views
from pipeline.wire.messages import Answer
from pipeline.wire.segments import Reader

log = logging.getLogger("pipeline")


def read_part(
    answer: Answer, body: np.ndarray, spec: Spec, segments: Reader, keep: bool
) -> Part | None:
    """None if the chunk is lost: its worker died with its shared memory, or made it wrongly.

    The collector has checked the layout, but does not read bodies. Raises `PermissionError` if the
    worker's shared memory is closed to this process.
    """
    arrays = views(answer.layout, body)
    if answer.shared:
        shared = segments.open(answer.shared, answer.run, answer.worker, keep)
        if shared is None:
            log.info("A chunk of worker %d names shared memory that is gone.", answer.worker)
            return None
        arrays = shared | arrays
    part = Part.from_wire(
        arrays, spec.frame_stack, answer.worker, answer.incarnation, answer.sequence
    )
    cuts = np.count_nonzero(part.cut)
    if any(len(finals) != cuts for finals in part.finals.values()):
        log.warning("Refused a chunk of worker %d: final_obs does not match cut.", answer.worker)
        return None
    return part
