"""The rules for pandas, against the installed version."""

import random

import numpy as np
import pytest
from compiling import compare, compare_in_trainer, dataset_of, is_batched, numbers

import stoker

pd = pytest.importorskip("pandas")

READS = [
    "row = self.df.iloc[i]\nreturn torch.tensor(row.iloc[:-1].to_numpy(np.float32)), row['c']",
    "self.df.iloc[i].values.astype('float32')",
    "self.df.iloc[i, 1:].values.astype(np.float64), self.df.iloc[i, 0]",
    "np.array(self.df.iloc[-i, [2, 1]], dtype=np.float32)",
    "torch.tensor(self.df.iloc[i][['b', 'c']].values.astype(float))",
    "self.df.loc[i, 'b'], self.df.at[i, 'a'], self.df.iat[i, 2]",
    "self.df.loc[i, ['b', 'c']].to_numpy(dtype=np.float32), self.df.loc[i].b",
    "self.df.loc[i, 'b':'c'].astype('float32').values",
    "self.df['b'][i], self.df['a'].iloc[i], self.df.c.values[i], self.df.index[i], len(self.df)",
    "self.df.iloc[i].drop('a').values.astype(np.float32), int(self.df.iloc[i]['c'])",
    "torch.FloatTensor(self.df.iloc[i, 1:].values)",
    "self.df.iloc[i + 5]['b'], self.df.iloc[i].to_numpy()",
    "a, b, c = self.df.iloc[i]\nreturn a, b, c",
    "self.df.iloc[i : i + 2, 1:].values, self.df['b'].iloc[i : i + 3].to_numpy()",
    "np.array(self.df.iloc[i : i + 2][['c', 'b']], 'f4'), self.df.iloc[i : i + 2]['b'].values",
]


def frame(seed):
    rng = random.Random(seed)
    shared = rng.choice([None, None, "float32", "int64"])
    df = pd.DataFrame({name: numbers(rng, (26,), shared).copy() for name in "abc"})
    odd = rng.choice([None, None, None, "str", "object", "category", "Int64", "datetime64[ns]"])
    if odd is not None:
        df["a"] = pd.Series(range(26)).astype(odd)
    order = rng.choice(["plain", "plain", "shuffled", "repeated", "text"])
    if order == "shuffled":
        df = df.sample(frac=1, random_state=seed)
    elif order != "plain":
        df.index = [at // 2 if order == "repeated" else f"r{at}" for at in range(26)]
    return df


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("body", READS)
def test_rows_and_cells_over_dtypes_and_labels(body):
    shares = []
    for seed in range(30):
        shares.append(compare(lambda: dataset_of(body, df=frame(seed))))  # noqa: B023
        if seed < 10:
            compare_in_trainer(lambda: dataset_of(body, df=frame(seed)))  # noqa: B023
    assert max(shares) > 0


@pytest.mark.parametrize("body", READS[:10])
def test_the_usual_reads_have_batch_rules(body):
    df = pd.DataFrame({"a": range(24), "b": np.arange(24.0), "c": np.ones(24, "f4")})
    assert is_batched(dataset_of(body, df=df))


def test_an_edit_of_the_frame_shows_in_the_next_batch():
    df = pd.DataFrame({"a": np.zeros(24), "b": np.zeros(24)})
    batches = iter(stoker.DataLoader(dataset_of("self.df.iloc[i]['b']", df=df), 8))
    assert next(batches).sum() == 0
    df.loc[9, "b"] = 5
    assert next(batches).sum() == 5
