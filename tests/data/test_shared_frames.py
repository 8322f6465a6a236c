"""`share` of a pandas frame, against the frame itself."""

import inspect
import pickle
import re
from collections.abc import Iterator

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


def with_gaps():
    columns = {
        "text": [None if at % 5 == 3 else f"a/{at % 4}.jpg" for at in range(12)],
        "word": pd.Series(
            [None if at % 4 == 2 else f"w{at % 3}" for at in range(12)], dtype=object
        ),
        "x": np.arange(12) / 2,
        "k": np.arange(12) % 3,
    }
    return pd.DataFrame(columns).set_axis(np.arange(12)[::-1])


def contents(value):
    """What is equal for equal results, taking a shared column for the one that it was made from."""
    if isinstance(value, pd.DataFrame):
        return [contents(column) for _, column in value.items()]
    if isinstance(value, pd.Series):
        return value.name, repr(value.index.tolist()), contents(value.array)
    if isinstance(value, (pd.Index, pd.api.extensions.ExtensionArray)):
        return str(getattr(value.dtype, "original", value.dtype)), repr(list(value))
    if isinstance(value, (list, tuple, Iterator)):
        return list(map(contents, value))
    return type(value) if " at 0x" in repr(value) else repr(value)


def outcome(code, df):
    names = {"df": df, "pd": pd, "np": np, "plain": with_gaps(), "one": 1, "pickle": pickle}
    try:
        return contents(eval(code, names)), contents(df)
    except Exception as error:
        return type(error)


ABOUT_STORAGE = {"dtype", "dtypes", "nbytes", "memory_usage", "info", "infer_objects"}
NOT_RESULTS = {"sample", "plot", "hist", "boxplot", "style", "to_clipboard"}
CHANGES_THE_FRAME = {"clip"}  # in pandas 2.0, by mistake


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("table", ["df", "df.text", "df.word"])
def test_each_method_without_arguments_gives_pandas_result(table):
    whole = with_gaps()
    kind, shared = type(eval(table, {"df": whole})), stoker.share(whole)
    for name in (
        {x for x in dir(kind) if x[0] != "_"} - ABOUT_STORAGE - NOT_RESULTS - CHANGES_THE_FRAME
    ):
        code = f"{table}.{name}" + "()" * inspect.isroutine(getattr(kind, name))
        assert outcome(code, shared) == outcome(code, whole), code


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("column", ["text", "word"])
@pytest.mark.parametrize(
    "code",
    [
        "df.groupby('k').C.first(), df.groupby('k').ffill(), df.groupby('C', dropna=False).size()",
        "df.C.str.upper(), df.C.str.split('/', expand=True), df.C.replace('w1', 'q'), 'p' + df.C",
        "df.C.values[1:3], df.C.values.astype(str), df.C.values.tolist(), df.C.values == 'w1'",
        "isinstance(df.C.values, np.ndarray), df.word.values.reshape(-1, 1).shape, np.array(df.C)",
        "df.C.where(df.k > 0, 'q'), df.C.isin(['w1', None]), df.C.map({'w1': 1}), df.C * 2",
        "df.sort_values('C'), df.set_index('C'), df.drop_duplicates('C'), df.query('k == @one')",
        "df.merge(df, on='C'), df.pivot_table('x', 'C', 'k'), df.select_dtypes(object)",
        "df.iloc[3], df[['x', 'C']].iloc[3].values, df.iloc[::2].bfill(), df.C.reindex([1, 99])",
        "df.ffill(inplace=True) is df, df.update(plain.shift(1))",
        "df.dropna(subset='C', inplace=True) is df, df.pop('C').ffill()",
        "pd.get_dummies(df.C), pd.factorize(df.C), pd.unique(df.C), pd.concat([df.C, plain.C])",
        "plain.assign(z=df.C).ffill(), plain.assign(z=df.C).z.where(plain.k > 0, 'q')",
        "pickle.loads(pickle.dumps(df)).ffill(), pd.DataFrame(df).bfill(), plain.C == df.C",
    ],
)
def test_methods_and_functions_give_pandas_results(code, column):
    code = re.sub(r"\bC\b", column, code)
    expected = outcome(code, with_gaps())
    assert not isinstance(expected, type)
    assert outcome(code, stoker.share(with_gaps())) == expected


@pytest.mark.parametrize(
    "code",
    [
        "df[df.label > 0].reset_index(drop=True)",
        "df.sample(frac=0.9).assign(y=1).drop(columns='x')",
        "df.query('label > 0').dropna(subset='x').sort_values('path')",
    ],
)
def test_a_selection_stays_packed(code):
    assert str(eval(code, {"df": stoker.share(frame(24))}).tags.dtype) == "shared"


def test_values_are_unpacked_once_and_not_pickled():
    shared = stoker.share(frame(24))
    before = pickle.dumps(shared)
    assert shared.tags.values is shared.tags.values
    assert pickle.dumps(shared) == before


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


@pytest.mark.parametrize(
    "body",
    [
        "str(self.df.tags.values[2:4]), str(self.df.tags.values[i : i + 1])",
        "(path,) = self.df[['path']].iloc[i]\nreturn path, str(self.df.iloc[i, :2].values[1])",
    ],
)
def test_the_compiler_keeps_the_types_of_its_parts(body):
    compare(lambda: dataset_of(body, df=stoker.share(frame(24))))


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
