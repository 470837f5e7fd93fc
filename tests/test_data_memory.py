import itertools
import tracemalloc

import numpy as np
import pytest
import torch
from helpers import Wrapped, patterns, picture, save_folder
from torch.utils.data import DataLoader, Dataset, IterableDataset

import bandprobe as bp


class Counted(Dataset):
    """Each image holds its own index."""

    def __init__(self, label):
        self.label, self.reads = label, 0

    def __len__(self):
        return 50_000

    def __getitem__(self, index):
        self.reads += 1
        return torch.full((1, 2, 2), index / 50_000), self.label(index)


def indices(data):
    return (data.peek(99).images[:, 0, 0, 0] * 50_000).round().long().tolist()


@pytest.mark.parametrize("by_class", [False, True])
def test_a_limit_reads_little_of_a_loader_and_samples_a_sorted_one(by_class):
    dataset = Counted(lambda index: index // 5000 if by_class else index % 10)
    data = bp.load_data(DataLoader(dataset, 500), limit=10)
    assert dataset.reads < 50 and data.all_labels().tolist() == list(map(dataset.label, indices(data)))
    assert indices(data) == (indices(bp.load_data(dataset, limit=10)) if by_class else list(range(10)))


def test_a_limit_ends_an_endless_stream_and_samples_a_sorted_one():
    mixed, by_class = Counted(lambda index: index % 10), Counted(lambda index: index // 100)
    assert indices(bp.load_data(map(mixed.__getitem__, itertools.count()), limit=10)) == list(range(10))
    data = bp.load_data(map(by_class.__getitem__, range(1000)), limit=20)
    assert len(data) == 20 and len(data.all_labels().unique()) > 5
    assert data.all_labels().tolist() == list(map(by_class.label, indices(data)))


def test_a_long_table_takes_little_memory_a_row(tmp_path):
    picture(patterns(1)[0][0]).save(tmp_path / "a.png")
    (tmp_path / "labels.csv").write_text("file,label\na.png,1\n")
    bp.load_data(tmp_path)  # imports
    (tmp_path / "labels.csv").write_text("file,label\n" + "a.png,1\n" * 20_000)
    tracemalloc.start()
    bp.load_data(tmp_path, limit=10)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 200 * 20_000


def test_work_that_cannot_fit_is_refused(monkeypatch, folder):
    monkeypatch.setattr("bandprobe.data.capacity.total_memory", lambda: 2**20)
    many = np.zeros((500, 3, 4, 4), "uint8")
    for data, size, cause in ((folder, 8192, "one image of 8192"), (many, 32, "500 images of 32 x 32")):
        with pytest.raises(bp.InputError, match=cause):
            bp.load_data(data, size=size)
    assert len(bp.load_data(many, size=32, limit=50)) == 50
    with pytest.raises(bp.InputError, match="Collecting 50,000 images"):
        bp.load_data(DataLoader(Counted(int), 10))


def test_an_odd_size_is_found_before_the_attack(net, tmp_path):
    x, y = patterns(40)
    picture(torch.zeros(3, 12, 13)).save(save_folder(tmp_path, x, y, "abcd") / "d/odd.png")
    seen = []
    model = Wrapped(net, lambda images: seen.append(len(images)) or images)
    for data in (tmp_path, [*zip(x, y, strict=True), (torch.zeros(3, 12, 13), 0)]):
        with pytest.raises(bp.InputError, match=r"\(3, 12, 13\).*--size"):
            bp.evaluate(model, data, bp.Threat(0.03), checks=False)
    assert sum(seen) <= 8


@pytest.mark.parametrize("batch_size", [8, None])
def test_a_loader_over_an_iterable_data_set_is_read_to_its_end(batch_size, net):
    x, y = patterns(40)

    class Stream(IterableDataset):
        def __iter__(self):
            return zip(x, y, strict=True)

    loader = DataLoader(Stream(), batch_size)
    assert torch.equal(bp.load_data(loader).peek(99).images, x)
    assert bp.evaluate(net, loader, bp.Threat(1 / 255), attack="noise").record.images == 40
