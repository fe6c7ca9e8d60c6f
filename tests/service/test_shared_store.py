import os

import pytest

from quantship.api.source_entry import FileEntry
from quantship.core.errors import DamagedError, InputError
from quantship.core.step import Step
from quantship.core.store import Store
from quantship.service.published import PublishedRepo
from quantship.service.shared_store import open_shared_store, receive, send, send_user_files
from tests.support.files import write_files
from tests.support.servers import s3_server

IMATRIX = Step("imatrix", "m", "", {"text": 1})


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    with s3_server(tmp_path_factory.mktemp("s3")) as env:
        yield env


@pytest.fixture(params=["folder", pytest.param("s3", marks=pytest.mark.slow)])
def shared(request, tmp_path, monkeypatch):
    env = request.getfixturevalue("s3") if request.param == "s3" else {"QUANTSHIP_SHARED": str(tmp_path / "shared")}
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    open_shared_store().create()
    return open_shared_store().within(tmp_path.name)


def writing(data):
    return lambda job: write_files(job.folder, {"deep/out": data}) and None


def damage(shared, file):
    shared._files.pipe_file(shared._path("files", file.sha256), b"?" * file.size_bytes)


def test_documents_are_written_listed_and_deleted(shared):
    assert (shared.names(), shared.read("a", PublishedRepo)) == ([], None)
    shared.write("a", PublishedRepo(repo="acme/m"))
    shared.within("job").write("b", PublishedRepo(repo="acme/n"))
    assert (shared.names(), shared.read("a", PublishedRepo).repo) == (["a", "job"], "acme/m")
    with pytest.raises(InputError, match="cannot be read"):
        shared.read("a", FileEntry)
    shared.forget("a")
    shared.within("job").remove()
    assert shared.names() == []


def test_sent_files_arrive_intact_and_are_fetched_once(shared, store, tmp_path):
    data = os.urandom(40 << 20)  # of several parts
    files, other = send(store, shared, "imatrix", store.run(IMATRIX, writing(data)).files), Store(tmp_path / "other")
    for _ in range(2):
        assert receive(other, shared, "m", "imatrix", files).files["deep/out"].path.read_bytes() == data
    assert [run.reused for run in other.runs] == [False, True]


def test_received_files_do_not_replace_a_workers_own_output_of_the_same_step(shared, store, tmp_path):
    files = send(store, shared, "imatrix", store.run(IMATRIX, writing(b"the builder's")).files)
    own = (other := Store(tmp_path / "other")).run(IMATRIX, writing(b"rounded here"))
    assert receive(other, shared, "m", "imatrix", files).files["deep/out"].path.read_bytes() == b"the builder's"
    assert own.files["deep/out"].path.read_bytes() == b"rounded here"


def test_a_file_damaged_in_transit_is_detected_and_can_be_sent_again(shared, store, tmp_path):
    paths = {"text": write_files(tmp_path, {"text": b"words"}) / "text"}
    sent_files = send_user_files(store, shared, "text", paths)
    damage(shared, sent_files[0])
    with pytest.raises(DamagedError, match="text is damaged"):
        receive(store, shared, "m", "text", sent_files)
    assert not list(store.home.glob("store/receive/*/text"))
    send_user_files(store, shared, "text", paths)
    assert receive(store, shared, "m", "text", sent_files).files["text"].path.read_bytes() == b"words"


def test_a_silently_corrupted_stored_file_is_detected_on_sending_and_then_rebuilt(shared, store):
    output = store.run(IMATRIX, writing(b"sound"))
    path = output.files["deep/out"].path
    before = path.stat()
    path.write_bytes(b"wrong")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(DamagedError):
        send(store, shared, "imatrix", output.files)
    assert store.run(IMATRIX, writing(b"sound")).files["deep/out"].path.read_bytes() == b"sound"


@pytest.mark.slow
def test_a_wrong_key_is_bad_input_and_is_not_shown(s3, monkeypatch):
    for name, value in (s3 | {"QUANTSHIP_SHARED_SECRET": "not-the-secret"}).items():
        monkeypatch.setenv(name, value)
    with pytest.raises(InputError, match="was denied") as caught:
        open_shared_store().write("a", PublishedRepo(repo="acme/m"))
    assert "not-the-secret" not in str(caught.value)


@pytest.mark.parametrize(
    ("url", "cause"), [("shared", "absolute"), ("s3://key:secret@bucket", "password"), ("nope://bucket", "cannot open")]
)
def test_an_invalid_shared_store_url_is_refused(monkeypatch, url, cause):
    monkeypatch.setenv("QUANTSHIP_SHARED", url)
    with pytest.raises(InputError, match=cause):
        open_shared_store().create()
