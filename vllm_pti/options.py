"""A request's `pti` field."""

from typing import Any

from pydantic import BaseModel, ConfigDict, StrictStr

from vllm_pti.errors import PTIError, parse
from vllm_pti.strengths import MAX_STRENGTH, Strength, Strengths


class Options(BaseModel):
    model_config = ConfigDict(extra="forbid")

    vectors: StrictStr | None = None
    scale: Strength | None = None
    lambda_k: Strength | None = None
    lambda_v: Strength | None = None
    lambda_k_img: Strength | None = None
    lambda_v_img: Strength | None = None
    lambda_k_txt: Strength | None = None
    lambda_v_txt: Strength | None = None

    @classmethod
    def from_field(cls, value: Any, default: bool = False) -> Options | None:
        """None if the field asks for stock vLLM. `default` is what no value means."""
        value = default if value is None else value
        if isinstance(value, bool):
            return cls() if value else None
        if not isinstance(value, dict):
            raise PTIError("pti: Input should be true, false, null or an object", "pti")
        return parse(cls, value, "pti")

    def strengths(self, recommended: Strengths | None) -> Strengths | None:
        """The most specific value wins. None if neither these options nor the file give any."""
        given: dict[str, float] = self.model_dump(exclude_none=True, exclude={"vectors", "scale"})
        if not (given or recommended):
            return None
        scale = 1.0 if self.scale is None else self.scale
        values = {}
        for name, value in recommended or Strengths.both(0.0, 0.0):
            for_both_modalities = given.get(name.rpartition("_")[0], float(value))
            values[name] = scale * given.get(name, for_both_modalities)
        if max(map(abs, values.values())) > MAX_STRENGTH:
            raise PTIError(f"pti.scale: it takes a strength past ±{MAX_STRENGTH:g}", "pti.scale")
        return Strengths(**values)
