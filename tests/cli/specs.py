"""Specs for the tests that start components by hand."""

import time
from dataclasses import replace
from functools import partial

import pipeline as pl
from tests.toys import Counter, Stamp

endless = pl.Spec(partial(Counter, 1000), Stamp(), envs_per_worker=1, horizon=4, vacancy_timeout=1)
lone = replace(endless, workers=1, vacancy_timeout=60)
enriched = replace(lone, enrich=pl.GAE(), enrichers=1)
arrival = replace(lone, order="arrival")
longer = replace(lone, horizon=9)
hanging = replace(
    lone, env=partial(Counter, on_step=lambda env: time.sleep(1000)), step_timeout=0.5
)
large = replace(arrival, env=partial(Counter, 1000, size=20_000))
walk = pl.Spec("walk", workers=1, envs_per_worker=1, horizon=8, total_steps=800)
