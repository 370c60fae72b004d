"""Which sample of a DataLoader's dataset held the bad index."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, Subset, default_collate
from transformers import default_data_collator

from tests.support.programs import V, llama, run

BAD = 13


def dataset(field="input_ids"):
    rows = [
        {name: torch.randint(1, V, (6,)) for name in ("input_ids", "labels")} for _ in range(24)
    ]
    rows[BAD][field][4] = V + 2
    return rows


def sample_of(loader, prefetch=False):
    model = llama()

    def train():
        for batch in list(loader) if prefetch else loader:
            model(**{name: each.clone() for name, each in batch.items()})  # as a copy to a GPU does

    return run(train)


@pytest.mark.parametrize("field", ["input_ids", "labels"])
@pytest.mark.parametrize("prefetch", [False, True])
@pytest.mark.parametrize("workers", [{}, {"num_workers": 2}, {"num_workers": 2, "in_order": False}])
def test_the_sample_is_found_in_a_shuffled_loader(workers, prefetch, field):
    ended = sample_of(DataLoader(dataset(field), 4, shuffle=True, **workers), prefetch)
    assert [ended.incident[name] for name in ("sample", "argument", "column")] == [BAD, field, 4]


def test_a_subsets_sample_is_also_given_in_the_whole_dataset():
    ended = sample_of(DataLoader(Subset(dataset(), [20, 3, BAD, 1]), 4))
    assert ended.incident["sample"] == 2 and f"{BAD} in the dataset behind it" in ended.report


def packed(samples):
    return {name: each.view(1, -1) for name, each in default_collate(samples).items()}


@pytest.mark.parametrize(
    ("collate", "sample"),
    [
        (lambda samples: default_collate(samples), BAD),
        (lambda samples: default_collate(samples[::-1]), BAD),
        (packed, BAD),
    ],
    ids=["in order", "reordered", "packed"],
)
def test_where_rows_are_not_the_samples_the_ids_tell_which_it_is(collate, sample):
    assert sample_of(DataLoader(dataset(), 4, collate_fn=collate)).incident["sample"] == sample


class OwnDataset(torch.utils.data.Dataset):
    def __init__(self):
        self.rows = [{name: ids.tolist() for name, ids in row.items()} for row in dataset()]

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index]


def padded(samples):
    return {name: torch.tensor([[*each[name], 1] for each in samples]) for name in samples[0]}


@pytest.mark.parametrize(
    ("data", "collate", "workers", "sample"),
    [
        (OwnDataset, padded, 0, BAD),
        (OwnDataset, default_data_collator, 1, BAD),
        (lambda: OwnDataset().rows, padded, 1, BAD),
        (OwnDataset, padded, 1, [12, 13, 14, 15]),  # only the worker has seen the samples
    ],
)
def test_a_row_is_matched_to_its_sample_without_loading_that_again(data, collate, workers, sample):
    loader = DataLoader(data(), 4, collate_fn=collate, num_workers=workers)
    assert sample_of(loader).incident["sample"] == sample


def test_a_label_is_not_mistaken_for_the_same_number_among_the_inputs():
    rows = [(torch.tensor([3, 3]), torch.tensor(3 * (number == 6))) for number in range(8)]

    def train():
        for _, labels in DataLoader(rows, 4):
            F.cross_entropy(torch.ones(4, 3), labels)

    assert run(train).incident["sample"] == 6


def test_an_id_that_came_from_no_loader_has_no_sample():
    model = llama()

    def program():
        list(DataLoader(dataset(), 4))
        model(input_ids=torch.tensor([[0, V + 2]]))

    assert "sample" not in run(program).incident
