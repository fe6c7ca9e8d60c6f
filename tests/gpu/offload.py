"""One GGUF with all, some and none of its layers on the GPU: the logits must agree, and the server must say which."""

from dataclasses import replace

from quantship.api.formats import Toolchains
from quantship.engines.llama_cpp.engine import LLAMA_CPP
from quantship.recipe.profile import Profile
from quantship.stages.speed.benchmark import Benchmark
from tests.gpu.pipeline import LAYERS, build_variant, open_model, with_settings, write_random_model


def serve(context, artifact, gpu_layers):
    context = replace(with_settings(context, llama_cpp={"gpu_layers": gpu_layers}), toolchains=Toolchains())
    return LLAMA_CPP.server(artifact, Profile(), context)


def run(options):
    context = open_model(options, write_random_model(options), "Q4_K_M")
    store, quant = context.store, build_variant(context, "Q4_K_M").artifact
    reference = serve(context, context.unquantized, 0).compute_reference(store, context.corpus.evaluation)
    on_cpu = serve(context, quant, 0).measure_fidelity(store, reference).kld
    yield f"KL divergence on the CPU: {on_cpu:.3g}."
    for name, layers, (least, most) in (("all", None, (1, 1)), ("half", LAYERS // 2 + 1, (0.25, 0.75))):
        server = serve(context, quant, layers)
        kld = server.measure_fidelity(store, reference).kld
        benchmark = Benchmark(store, server, context.recipe.benchmark.without_a_sweep())
        with server.in_use():
            benchmark.run()
        speed = benchmark.speed
        yield f"With {name} of the layers offloaded: {kld:.3g}, and {speed.decode_tokens_per_s:,.0f} tokens/s."
        # A GPU rounds activations in smaller blocks than a CPU does, so the two are only close.
        assert 0.7 < kld / on_cpu < 1.3, "The GPU's logits differ from the CPU's."
        if not options.on_cpu:
            assert speed.target != "cpu" and speed.gpus, f"The speed was recorded for {speed.target}, on no GPU."
            assert least <= speed.gpus.offloaded_share <= most, f"The offloaded share is {speed.gpus.offloaded_share}."
