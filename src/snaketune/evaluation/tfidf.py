"""The classical text classifier: TF-IDF of words and characters, with logistic regression."""

import warnings
from collections.abc import Sequence

import numpy as np
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.multiclass import OneVsRestClassifier
from sklearn.pipeline import FeatureUnion, make_pipeline, make_union
from sklearn.preprocessing import MultiLabelBinarizer

MOST_WEIGHTS = 4_000_000
"""Features times labels. L-BFGS holds about 30 numbers of 8 bytes for each, so this is 1 GB."""
MOST_STEPS = 100
C = 20


class TfidfClassifier:
    """It is fitted as it is made. The same rows give the same probabilities."""

    def __init__(self, texts: Sequence[str], labels: Sequence[str] | Sequence[list[str]]) -> None:
        """Each text has one label, or each has a list of them. Then every label has a regression of its own."""
        several, columns = not isinstance(labels[0], str), MultiLabelBinarizer(sparse_output=True)
        marks = columns.fit_transform(labels if several else [[label] for label in labels])
        self.labels: list[str] = columns.classes_.tolist()
        """Sorted, as the columns of `probabilities` are."""
        self._shares, self._model = np.asarray(marks.mean(axis=0)), None
        if len(self.labels) > (0 if several else 1) and any(map(str.strip, texts)):
            regression = LogisticRegression(C=C, max_iter=MOST_STEPS)
            last = OneVsRestClassifier(regression) if several else regression
            targets = marks.astype(np.int8).toarray() if several else labels
            # It warns of the bound on its steps, and of a label that all rows have.
            with warnings.catch_warnings(action="ignore", category=UserWarning):
                self._model = make_pipeline(_features(len(self.labels)), last).fit(texts, targets)

    def probabilities(self, texts: Sequence[str]) -> np.ndarray:
        """Return a row for each text. With one label, or no text to learn from, each has the labels' shares."""
        if self._model is None:
            return self._shares.repeat(len(texts), axis=0)
        return self._model.predict_proba(texts)[:, -len(self.labels) :]


def _features(labels: int) -> FeatureUnion:
    """Make the vectorizer: runs of 1 or 2 words, and of 2 to 5 characters within a word, the commonest of each."""
    shared = {"sublinear_tf": True, "max_features": MOST_WEIGHTS // (2 * labels), "dtype": np.float32}
    return make_union(
        TfidfVectorizer(ngram_range=(1, 2), token_pattern=r"\w+|[^\w\s]", **shared),
        TfidfVectorizer(ngram_range=(2, 5), analyzer="char_wb", **shared),
    )
