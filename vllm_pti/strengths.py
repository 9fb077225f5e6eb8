"""How hard to steer."""

from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

MAX_STRENGTH = 10.0

Strength = Annotated[
    float, Field(strict=True, allow_inf_nan=False, ge=-MAX_STRENGTH, le=MAX_STRENGTH)
]


class Strengths(BaseModel):
    """λ for the keys and values of the image rows and of the text row."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    # In the order of vectors.TENSORS.
    lambda_k_img: Strength
    lambda_v_img: Strength
    lambda_k_txt: Strength
    lambda_v_txt: Strength

    @classmethod
    def both(cls, key: float, value: float) -> Strengths:
        """The same strengths for both modalities, as the paper sets them."""
        return cls(lambda_k_img=key, lambda_v_img=value, lambda_k_txt=key, lambda_v_txt=value)

    def values(self) -> list[float]:
        return list(self.model_dump().values())
