"""Reference learners, one file each, written against the public names only."""

from pipeline.learners.common import Learner
from pipeline.learners.dqn import DQN
from pipeline.learners.ppo import PPO
from pipeline.learners.sac import SAC

LEARNERS: dict[str, type[Learner]] = {"ppo": PPO, "dqn": DQN, "sac": SAC}
