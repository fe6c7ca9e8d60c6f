"""Each of ModelOpt's methods on the GPU: its export must pass the audit. The default's is also emulated."""

from typing import get_args

from quantship.formats.modelopt.format import CHECKPOINT
from quantship.recipe.model import Method
from tests.gpu.pipeline import build_variant, open_model, with_settings, write_random_model


def run(options):
    context, failures = open_model(options, write_random_model(options), "NVFP4"), []
    default = build_variant(context, "NVFP4")
    device = default.quantization["device"]
    assert (device == "cpu") == options.on_cpu, f"The calibration ran on {device}."
    toolchain = CHECKPOINT.toolchain(context)
    kld = CHECKPOINT.make_emulator(default.artifact, context)(toolchain, None).fidelity.kld
    yield f"NVFP4 was calibrated on {device}, and its emulated KL divergence is {kld:.3g}."
    assert 0 < kld < 0.5
    cases = {"FP8": ("FP8", {"kv_cache": "fp8"})}
    if not options.on_cpu:
        others = (method for method in get_args(Method) if method != context.recipe.modelopt.method)
        cases |= {method: ("NVFP4", {"method": method}) for method in others}
    for name, (variant, settings) in cases.items():
        try:
            build_variant(with_settings(context, modelopt=settings), variant)
            yield f"{name} passed."
        except Exception as error:  # the other methods may still work
            print(getattr(error, "output", ""))
            failures.append(f"{name}: {error}")
    assert not failures, "\n".join(failures)
