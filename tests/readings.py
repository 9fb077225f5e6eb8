"""Compares a report's signals and evidence with the oracle's."""

import pytest

TEXT = " The picture shows a cat beside a bicycle, and far behind them both stands a tall giraffe."
WORDS = ["cat", "bicycle", "giraffe"]
BAND = slice(18, 26)  # The paper's layers 20 to 27 of 32, in 30.


SIGNALS = {"method": "ask", "signals": True, "states": True}


def assert_agrees(report, expected, band=BAND):
    """Gives the places of the evidence's patches among the image's tokens."""
    places = []
    assert len(report["objects"]) == len(expected)
    for found, read in zip(report["objects"], expected, strict=True):
        weights, attended = (read["attention"][band].mean(0) * read["shows_pixels"]).topk(3)
        places += attended.tolist()
        wanted = {
            "position": read["position"],
            "logprob": read["logprob"],
            "entropy": read["entropy"],
            "image_attention": read["attention"].sum(1).tolist(),
            "lens_best": read["lens"].amax(1).tolist(),
            "lens_attended": read["lens"][:, attended].amax(1).tolist(),
        }
        for name, value in wanted.items():
            got = found["signals"][name]
            got = [*got.values()] if isinstance(value, list) else got
            assert got == pytest.approx(value, abs=2e-3, rel=1e-3), name
        if report["method"] == "ask":
            for got, state in zip(found["signals"]["states"], read["states"], strict=True):
                assert got == pytest.approx(state.tolist(), abs=5e-3, rel=1e-3)
        shown = [patch["attention"] for patch in found["evidence"]]
        assert shown == pytest.approx(weights.tolist(), abs=1e-4)
    return places
