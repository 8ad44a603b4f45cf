"""A remote source is one module and a row of the table: nothing else needs to know of it."""

import hashlib

import pytest

from layerproof import sources
from layerproof.service.watcher.candidates import candidates
from layerproof.service.watcher.snapshot import take_snapshot
from layerproof.settings import Settings
from layerproof.settings.watch import WatchList
from layerproof.sources.protocol import Listing, Location, Origin, RemoteFile, RemoteFiles, json_digest
from layerproof.stages.fetch import open_headers, resolve
from layerproof.store.pruning import inventory
from tests.support.storage import DELETING, FIRST, addressed_by, fetched, in_shards, sharded, tiny_files, tiny_tensors

MODEL, FILES = "memory://bucket/Model", tiny_files()


class InMemory:
    SCHEME = "memory://"

    def parse(self, model):
        return Location(model) if model.startswith("memory://") else None

    def canonical_id(self, id):
        return id if id.startswith("memory://") else None

    def pin(self, location, find_download):
        return self.list_files(location).files.checkpoint_only()

    def list_files(self, location):
        hashes = {name: hashlib.blake2s(data).hexdigest() for name, data in FILES.items()}
        files = {name: RemoteFile(size=len(FILES[name]), hash=hashes[name]) for name in FILES}
        origin = Origin(id=location.id, revision=self.revision_of(files), files=files)
        return Listing(origin.id, origin.revision, RemoteFiles(origin, self.stream), hashes.get)

    def walk(self, id):
        files = self.list_files(Location(MODEL)).files.origin.files
        return ((f"{MODEL}/{name}".removeprefix(f"{id}/"), file) for name, file in files.items())

    def revision_of(self, files):
        return json_digest({name: file.hash for name, file in files.items()}) * 2

    def stream(self, origin, name, start, stop):
        yield FILES[name][start:stop]

    def hasher(self, file):
        return hashlib.blake2s()

    def require_unchanged(self, origin):
        pass

    def cached_file(self, origin, name):
        return None

    def is_offline(self):
        return False


@pytest.fixture(autouse=True)
def in_the_table(monkeypatch):
    monkeypatch.setattr(sources, "BUCKETS", [bucket := InMemory(), *sources.BUCKETS])
    monkeypatch.setattr(sources, "REMOTES", [bucket, *sources.REMOTES])


def test_it_is_inspected_and_watched():
    assert open_headers(resolve(MODEL, Settings())).tensors.keys() == tiny_tensors().keys()
    assert take_snapshot(sources.locate(MODEL)).why_incomplete() is None


def test_a_prefix_of_it_is_watched():
    watch_list = WatchList(folders=[{"folder": "memory://bucket/"}])
    [found] = candidates(watch_list.folders[0], watch_list)
    assert (found.location.id, found.commit) == (MODEL, resolve(MODEL, Settings()).model.revision)


def test_it_is_downloaded_sharded_and_listed():
    outcome, shards = sharded(MODEL, **DELETING)
    assert (outcome.findings, in_shards(shards)) == ([], tiny_tensors())
    outcome, checkpoint = fetched(MODEL)
    assert (outcome.metrics.downloaded_bytes, addressed_by(checkpoint)) == (0, tiny_tensors())
    assert not (checkpoint.folder / FIRST).exists()
    assert {(item.kind, item.model) for item in inventory()} == {("download", MODEL), ("shards", MODEL)}
