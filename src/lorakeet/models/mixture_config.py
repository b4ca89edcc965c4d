"""The fields that the configs of mixtures of experts share."""

from typing import Annotated, Any, ClassVar, Self

from pydantic import Field, model_validator

from lorakeet.models.options import Options

MAX_EXPERTS = 2048
MAX_CHOSEN = 64

ExpertCount = Annotated[int, Field(gt=0, le=MAX_EXPERTS)]
ChosenCount = Annotated[int, Field(gt=0, le=MAX_CHOSEN)]


class MixtureConfig(Options):
    default_experts: ClassVar[int]

    # transformers reads the count under either name.
    num_experts: ExpertCount | None = None
    num_local_experts: ExpertCount | None = None
    num_experts_per_tok: ChosenCount

    # These act only in training.
    output_router_logits: Any = None
    router_aux_loss_coef: Any = None
    router_jitter_noise: Any = None

    @property
    def experts(self) -> int:
        return self.num_experts or self.num_local_experts or self.default_experts

    @model_validator(mode="after")
    def _check_experts(self) -> Self:
        if self.num_local_experts not in (None, self.experts):
            raise ValueError(
                f"its num_experts is {self.experts}, but its num_local_experts is {self.num_local_experts}"
            )
        if self.num_experts_per_tok > self.experts:
            raise ValueError(f"its num_experts_per_tok is {self.num_experts_per_tok}, of only {self.experts} experts")
        return self
