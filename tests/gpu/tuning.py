"""A tuned GGUF, whose sensitivities are estimated and whose weights are rounded on the GPU, beats the stock file."""

from tests.gpu.pipeline import build_variant, open_model, write_random_model

VARIANT = "tuned:Q3_K_M"


def run(options):
    tuning = build_variant(open_model(options, write_random_model(options), VARIANT), VARIANT).tuning
    yield f"KL divergence {tuning.tuned.kld:.3g}, against {tuning.stock.kld:.3g} for the stock {tuning.stock_type}."
    # A script that fails makes tuning fall back to a weaker method, so a file alone proves nothing.
    assert tuning.method.sensitivity == "estimated" and tuning.method.rounded_share > 0.9, " ".join(tuning.method.notes)
    assert tuning.shipped == "tuned"
