"""Plans of real-sized models through llama.cpp's own converter and quantizer."""

import json

import pytest

from quantship.memory.machines import machine_for
from quantship.pipeline.estimate.sizes import estimate_release
from quantship.pipeline.plan import read_request
from tests.support.family_tokenizers import byte_level
from tests.support.real_shapes import write_real_shape

pytestmark = [pytest.mark.real, pytest.mark.long]


@pytest.mark.parametrize("model", ["qwen3.5-27b", "nemotron-3.5-lightning"])
def test_the_estimate_offloads_as_many_layers_as_the_dry_run(model, llama, store, tmp_path):
    """Both have an MTP layer, which counts in -ngl. The converter takes only a tokenizer that it knows."""
    folder = write_real_shape(tmp_path, model)
    tokens = ("llama-bpe", "PreTrainedTokenizerFast", "Qwen3.5-4B", "<|eot_id|>", "<|begin_of_text|>")
    if model.startswith("qwen"):
        tokens = ("qwen35", "Qwen2Tokenizer", "Qwen3.5-4B", "<|im_end|>")
    ids = byte_level(folder, llama.tree.folder / "models", *tokens)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": ids["eos_token_id"]}))
    (tmp_path / "recipe.yaml").write_text("gguf: {projector: false}")
    request = read_request(str(folder), str(tmp_path / "recipe.yaml"), ["Q3_K_M"], None, "quick", False)
    plan = request.on_another_machine(machine_for("rtx-4090"))
    estimated, exact = estimate_release(plan), estimate_release(plan, dry_run_in=store)

    def count_offloaded(release):
        commands = {each.variant: each.command.args for each in reversed(release.servers)}
        return {variant: int(args[args.index("-ngl") + 1]) for variant, args in commands.items()}

    print(count_offloaded(estimated), count_offloaded(exact), estimated.variants, exact.variants)
    assert exact.variants[0].is_exact
    assert count_offloaded(estimated)["Q3_K_M"] == count_offloaded(exact)["Q3_K_M"]
    assert count_offloaded(estimated)["BF16"] == pytest.approx(count_offloaded(exact)["BF16"], abs=1)
