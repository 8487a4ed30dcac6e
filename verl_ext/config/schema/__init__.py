"""Every setting, with its type, bounds, default and meaning. Defaults are the DAPO paper's."""

from verl_ext.config.schema.algorithm import Algorithm, FilterGroups, KlControl, RolloutCorrection
from verl_ext.config.schema.base import Section
from verl_ext.config.schema.data import Curriculum, Data
from verl_ext.config.schema.distillation import Distillation
from verl_ext.config.schema.models import Actor, Critic, Fsdp, Model, Optim, PolicyLoss, Ref
from verl_ext.config.schema.reward import Reward, RewardFunction, RewardKwargs, RewardModelServing
from verl_ext.config.schema.rollout import Agent, MultiTurn, Rollout, ValSampling
from verl_ext.config.schema.trainer import RayKwargs, Trainer, TransferQueue

__all__ = [
    "Actor",
    "Agent",
    "Algorithm",
    "Config",
    "Critic",
    "Curriculum",
    "Data",
    "Distillation",
    "FilterGroups",
    "Fsdp",
    "KlControl",
    "Model",
    "MultiTurn",
    "Optim",
    "PolicyLoss",
    "Ref",
    "Reward",
    "RewardFunction",
    "RewardKwargs",
    "RewardModelServing",
    "Rollout",
    "RolloutCorrection",
    "Section",
    "Trainer",
    "ValSampling",
]


class ActorRolloutRef(Section):
    """`actor_rollout_ref`: verl's section for the policy, its update, its engines and its reference."""

    model: Model = Model()
    actor: Actor = Actor()
    rollout: Rollout = Rollout()
    ref: Ref = Ref()


class Config(Section):
    """The whole config. The properties are short ways to the sections under `actor_rollout_ref`."""

    data: Data = Data()
    actor_rollout_ref: ActorRolloutRef = ActorRolloutRef()
    algorithm: Algorithm = Algorithm()
    critic: Critic = Critic()
    distillation: Distillation = Distillation()
    reward: Reward = Reward()
    trainer: Trainer = Trainer()
    transfer_queue: TransferQueue = TransferQueue()
    ray_kwargs: RayKwargs = RayKwargs()

    @property
    def model(self) -> Model:
        return self.actor_rollout_ref.model

    @property
    def actor(self) -> Actor:
        return self.actor_rollout_ref.actor

    @property
    def rollout(self) -> Rollout:
        return self.actor_rollout_ref.rollout

    @property
    def ref(self) -> Ref:
        return self.actor_rollout_ref.ref
