"""A format, an engine and a metric that only this test knows reach every output of a release."""

from dataclasses import dataclass, replace

import pytest
from mlflow import MlflowClient

from quantship import registry
from quantship.api.artifact import Artifact
from quantship.api.engines import Engine
from quantship.api.findings import Metric
from quantship.api.formats import Format, VariantSpec
from quantship.api.usage import Command
from quantship.cli.summary import print_summary
from quantship.core.errors import InputError
from quantship.core.files import sha256_file
from quantship.core.step import StoredFile
from quantship.release.assemble import assemble
from quantship.release.card.card import render_summary
from quantship.release.mlflow.experiment import tracking_uri
from tests.support.fake_release import publish, run_cli, statuses, with_report


@dataclass(frozen=True)
class ToyArtifact(Artifact):
    file: StoredFile

    @property
    def path(self):
        return self.file.path

    @property
    def release_files(self):
        return {"model.toy": self.file}

    def relocated(self, folder, files):
        return replace(self, file=files["model.toy"])


class ToyFormat(Format):
    artifact_type = ToyArtifact
    repo_kinds = ("TOY",)
    build = inspect = None

    def open(self, home, path):
        return ToyArtifact("", "", StoredFile(path, path.stat().st_size, sha256_file(path)))

    def parse(self, variant):
        return VariantSpec("TOY", (variant,)) if variant == "TOY4" else None


class ToyEngine(Engine):
    name = title = "toy"
    format = ToyFormat()
    extra_file_names = ("toy.conf",)
    version = server = None

    def usage(self, format, entry, manifest, run):
        return [Command("toy", [f"toy-serve {entry.path}"], [])] if self.loads(format) else []

    def render_extra_files(self, artifact, entry, manifest, caveats, recipe):
        return {"toy.conf": f"{artifact.variant} from {manifest.repo}".encode()}


@pytest.fixture
def make_release(release_factory):
    registry.FORMATS.append(ToyEngine.format)
    registry.ENGINES.append(ToyEngine())

    def make(length):
        store, evidence, (baseline, quant) = release_factory.measure("Q4_K_M")
        metric = Metric(name="length", value=length, unit="words", interval=(length - 2, length + 2), better="higher")
        artifact = ToyArtifact("m", "TOY4", quant.files["m-Q4_K_M.gguf"])
        quant = replace(quant, name="TOY4", runs=(replace(quant.runs[0], variant="TOY4", engine="toy"),))
        baseline = replace(baseline, runs=(replace(baseline.runs[0], engine="toy"),))
        plan = replace(
            evidence.plan,
            variants=replace(evidence.plan.variants, names=("TOY4",)),
            engines=replace(evidence.plan.engines, used=("toy",), baselines=("toy",)),
        )
        quant = with_report(quant.with_artifact(artifact), metrics=(metric,))
        return assemble(store, replace(evidence, plan=plan), [baseline, quant])

    yield make
    registry.FORMATS.pop()
    registry.ENGINES.pop()


def test_the_card_the_report_and_both_summaries_show_the_metric(make_release, capsys):
    release = make_release(42)
    print_summary(release, stderr=False)
    card, report = ((release.folder / name).read_text() for name in ("README.md", "report.html"))
    assert release.folder.name == "m-TOY" and "# m TOY" in card
    assert "**toy** (tested on cpu" in card and "toy-serve model.toy" in card and "llama-server" not in card
    for text in (card, report, render_summary(release.manifest, []), capsys.readouterr().out):
        assert "length" in text and "42 words" in text and "40 to 44" in text


def test_compare_shows_the_metric(make_release):
    result = run_cli("compare", make_release(42).folder, make_release(52).folder, "--json")
    changes = {change["key"]: change["b"] for change in result.document["variants"][1]["changes"]}
    assert changes == {"length in words (cpu, toy)": 52, "length in words, 95% interval (cpu, toy)": [50, 54]}


@pytest.mark.mlflow
def test_the_format_is_published_to_its_own_repo_and_recorded_in_mlflow(make_release, release_factory):
    assert statuses(publish(make_release(42))) == ["committed"]
    assert "model.toy" in release_factory.hub.files("acme/m-TOY")
    assert release_factory.hub.files("acme/m-TOY")["toy.conf"] == b"TOY4 from acme/m-TOY"
    client = MlflowClient(tracking_uri(release_factory.home))
    (run,) = client.search_runs([client.get_experiment_by_name("quantship").experiment_id], "params.variant = 'TOY4'")
    assert [run.data.metrics[f"stages/length{end}"] for end in ("", "_low", "_high")] == [42, 40, 44]
    assert run.data.tags["stages/length/unit"] == "words"


def test_publish_repos_accepts_only_the_kinds_of_registered_formats(make_release, release_factory):
    release_factory.measure("Q4_K_M", publish={"repos": {"toy": "toys"}})
    with pytest.raises(InputError, match="unknown key GUFF"):
        release_factory.measure("Q4_K_M", publish={"repos": {"guff": "typo"}})
