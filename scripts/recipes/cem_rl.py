"""CEM-RL with importance mixing (Pourchot and Sigaud, 2019), on Pendulum.

A population is evaluated into one buffer. A critic learns from it, and improves half of each
generation. Individuals that are still likely under the new distribution are reused: their rows are
repeated, and no environment is stepped for them.

    python scripts/recipes/cem_rl.py
"""

import argparse
import copy
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import nn
from torch.distributions import Independent, Normal
from torch.nn.utils import parameters_to_vector, vector_to_parameters

import pipeline as pl

POPULATION, EPISODES = 10, 2


@dataclass
class Individual:
    parameters: torch.Tensor
    score: float
    ids: Sequence[int]
    generations: list[int] = field(default_factory=list)


class Actor(nn.Module):
    def __init__(self, parameters: torch.Tensor | None = None) -> None:
        super().__init__()
        self.net = nn.Sequential(nn.Linear(3, 24), nn.Tanh(), nn.Linear(24, 1), nn.Tanh())
        if parameters is not None:
            vector_to_parameters(parameters.clone(), self.parameters())

    def forward(self, obs: torch.Tensor) -> torch.Tensor:
        return 2 * self.net(obs)

    def vector(self) -> torch.Tensor:
        return parameters_to_vector(self.parameters()).detach()


def worth(net: nn.Module, obs: torch.Tensor, action: torch.Tensor) -> torch.Tensor:
    return net(torch.cat([obs, action], 1))[:, 0]


class Critic:
    def __init__(self) -> None:
        self.net = nn.Sequential(
            nn.Linear(4, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 1)
        )
        self.target = copy.deepcopy(self.net)
        self.optimizer = torch.optim.Adam(self.net.parameters(), 1e-3, fused=True)

    def improve(self, actor: Actor, buffer: pl.ReplayBuffer, updates: int) -> Actor:
        optimizer = torch.optim.Adam(actor.parameters(), 3e-3, fused=True)
        for update in range(updates):
            batch = buffer.sample(128)
            with torch.no_grad():
                future = worth(self.target, batch["next_obs"], actor(batch["next_obs"]))
            q = worth(self.net, batch["obs"], batch["action"])
            self.optimizer.zero_grad()
            nn.functional.mse_loss(q, batch["reward"] + batch["discount"] * future).backward()
            self.optimizer.step()
            optimizer.zero_grad()
            (-worth(self.net, batch["obs"], actor(batch["obs"])).mean()).backward()
            optimizer.step()
            if update % 50 == 49:
                self.target.load_state_dict(self.net.state_dict())
        return actor


def mix(
    last: list[Individual], old, new, count: int
) -> tuple[list[Individual], list[torch.Tensor]]:
    """`count` draws from `new`: old individuals where the densities allow, else fresh ones."""
    kept, fresh = [], []
    for individual in last:
        log_ratio = new.log_prob(individual.parameters) - old.log_prob(individual.parameters)
        if torch.rand(()).log() < log_ratio:
            kept.append(individual)
    while len(kept) + len(fresh) < count:
        draw = new.sample()
        if not last or torch.rand(()) > 0.9 * (old.log_prob(draw) - new.log_prob(draw)).exp():
            fresh.append(draw)
    return kept[:count], fresh


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--generations", type=int, default=25)
    parser.add_argument("--updates", type=int, default=200, help="for each improved individual")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    torch.manual_seed(args.seed)
    torch.set_num_threads(1)

    buffer, critic = pl.ReplayBuffer(200_000, gamma=0.98, n_step=3, seed=args.seed), Critic()
    archive: list[Individual] = []
    mean, drawn, old, reused = Actor().vector(), [], None, 0
    variance = torch.full_like(mean, 0.05)
    with pl.Pipeline("Pendulum-v1", Actor(), seed=args.seed) as pipe:
        for generation in range(args.generations):
            new = Independent(Normal(mean, variance.sqrt()), 1)
            stored = [one for one in drawn if one.ids[0] in buffer.ids]
            kept, fresh = mix(stored, old, new, POPULATION // 2)
            for individual in kept:
                individual.ids = buffer.repeat(individual.ids)
            actors, updates = list(map(Actor, fresh)), args.updates if len(buffer) else 0
            for _ in range(POPULATION // 2):
                actors.append(critic.improve(Actor(new.sample()), buffer, updates))
            results = zip(actors, pipe.evaluate(actors, EPISODES, into=buffer), strict=True)
            born = [Individual(actor.vector(), x.mean_return, x.ids) for actor, x in results]
            archive += born
            for individual in kept + born:
                individual.generations.append(generation)

            elite = sorted(kept + born, key=lambda one: one.score)[POPULATION // 2 :]
            vectors = torch.stack([individual.parameters for individual in elite])
            variance = 0.9 * variance + 0.1 * ((vectors - mean) ** 2).mean(0).clamp(max=0.1) + 1e-5
            mean, drawn, old = vectors.mean(0), kept + born[: len(fresh)], new
            reused += len(kept)
        score = pipe.evaluate(Actor(mean), 50).mean_return
    print(f"mean actor's return {score:.0f}; {len(archive)} individuals evaluated, {reused} reused")


if __name__ == "__main__":
    main()
