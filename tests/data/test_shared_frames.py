"""`share` of a pandas frame, against the frame itself."""

import pickle

import numpy as np
import pytest
import torch
from compiling import compare, dataset_of, is_batched
from support import Calls, assert_same

import stoker
from stoker.introspect.weight import biggest_collection

pd = pytest.importorskip("pandas")


def frame(size):
    columns = {
        "path": [f"images/{at}.jpg" for at in range(size)],
        "tags": [[at, "a"] if at % 3 else None for at in range(size)],
        "x": np.arange(size) / 2,
        "label": np.arange(size) % 4,
        "kind": pd.Categorical(["p", "q"] * (size // 2)),
    }
    return pd.DataFrame(columns, index=np.arange(size)[::-1])


@pytest.mark.parametrize("size", [12, 10_000])
@pytest.mark.parametrize(
    "read",
    [
        "df.iloc[3].tolist(), df.loc[3, 'path'], df.at[4, 'tags'], df.iat[-1, 0]",
        "df.path.values[2], df.groupby('path').x.sum().sum(), df.path.apply(len).max()",
        "df.iloc[1:].iloc[::2].tags.tolist(), df[df.label == 1].path.tolist()",
        "df.sample(frac=1, random_state=0).reset_index(drop=True).iloc[5].to_dict()",
        "df[df.path == 'images/5.jpg'].x.tolist(), df.tags.isna().sum(), df.path.nunique()",
        "df[['path']].iloc[2].tolist(), df.iloc[[4, -2]].values.tolist(), df.shape",
        "pd.concat([df, df]).path.tolist(), df.path.map(len).sum()",
        "df.explode('tags').tags.tolist(), df.tags.shift(1).tolist(), df.tags.fillna(0).tolist()",
        "(df.path + '!').tolist(), (df.path > 'images/3').sum(), df.path.max()",
        "type(df[['path', 'tags']].iloc[1].values), (df.path == df.path).all()",
        "list(df.head(3).itertuples()), repr(df.reindex([1, -5]).path.isna().tolist())",
    ],
)
def test_it_reads_like_the_frame(size, read):
    whole = frame(size)
    assert eval(read, {"df": stoker.share(whole), "pd": pd}) == eval(read, {"df": whole, "pd": pd})
    pd.testing.assert_frame_equal(whole, frame(size))


def test_its_objects_are_packed_and_a_row_travels_alone():
    whole = frame(20_000)
    assert biggest_collection(Calls(whole))[0] == "dataset.function"
    shared = stoker.share(whole)
    assert biggest_collection(Calls(shared)) is None
    assert (shared.x.dtype, shared.kind.dtype) == (whole.x.dtype, whole.kind.dtype)
    assert len(pickle.dumps(shared[["tags"]].iloc[:2])) < 3000
    assert stoker.share(whole.tags).tolist() == whole.tags.tolist()
    with pytest.raises(TypeError, match="read-only"):
        shared.tags.array[0] = 1


@pytest.mark.parametrize(
    "body",
    [
        "row = self.df.iloc[i]\nreturn row['path'], torch.tensor(row.x), row['label']",
        "self.df.loc[i, 'path'], self.df['path'].iloc[i], self.df.path.values[i]",
    ],
)
def test_the_compiler_reads_through_it(body):
    assert is_batched(dataset_of(body, df=stoker.share(frame(24))))
    assert compare(lambda: dataset_of(body, df=stoker.share(frame(24)))) > 0


class Paths:
    def __init__(self, table):
        self.table = table

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return self.table.iloc[index]["path"]


@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_workers_read_it_and_follow_a_new_one(context):
    dataset, options = Paths(None), {"multiprocessing_context": context, "num_workers": 1}
    with stoker.DataLoader(dataset, 4, persistent_workers=True, **options) as loader:
        for whole in frame(60_000), frame(12).iloc[2:]:
            dataset.table = stoker.share(whole)
            for _ in range(2):
                assert_same(list(loader), list(torch.utils.data.DataLoader(Paths(whole), 4)))
