"""The record of a model's training and held-out images. Model files store it as fingerprints, without file names."""

import base64
import hashlib
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from .dataset import MAIN_SPLITS, Dataset, Sample
from .formats.text import normalize_filename

_FINGERPRINT_BYTES = 6  # Against a million fingerprints, a new image collides with a probability of 1 in 280 million.
_HASHED_CONTENT_BYTES = 2048
_TRAINED_KEY = "trained"


def compute_fingerprint(path: Path) -> bytes:
    """Hash a file's name, size and middle bytes.

    The fingerprint does not change when the file is moved, and it differs between two datasets' 0001.png.
    """
    digest = hashlib.blake2b(os.fsencode(normalize_filename(path.name)), digest_size=_FINGERPRINT_BYTES)
    if path.is_file():  # A product can be a directory or a glob pattern, whose name alone is unique.
        with path.open("rb", buffering=0) as file:
            size = os.fstat(file.fileno()).st_size
            file.seek(max(size - _HASHED_CONTENT_BYTES, 0) // 2)
            digest.update(b"/%d/" % size + file.read(_HASHED_CONTENT_BYTES))
    return digest.digest()


def _get_paths(samples: Iterable[Sample]) -> set[Path]:
    return {sample.path for sample in samples}


def _compute_fingerprints(samples: Iterable[Sample]) -> frozenset[bytes]:
    return frozenset(map(compute_fingerprint, _get_paths(samples)))


def _decode_fingerprints(text: str) -> frozenset[bytes]:
    packed = base64.b64decode(text, validate=True)
    return frozenset(packed[start : start + _FINGERPRINT_BYTES] for start in range(0, len(packed), _FINGERPRINT_BYTES))


@dataclass(frozen=True)
class SplitRecord:
    """Identifies the images in each split of a training run, so that later runs avoid data leakage.

    Attributes:
        fingerprints: the image fingerprints by split name. The key "trained" holds the property `trained`.
        is_from_0_2_0: the model is from release 0.2.0, which stored no record. Its splits are recomputed with that
            release's algorithm.
        is_resumed: the run is being resumed, so the dataset is known to be the one that it started with.
        min_holdout_file_count: a dataset with fewer files gets no generated holdout splits, unless they are recorded.
    """

    fingerprints: dict[str, frozenset[bytes]] = field(default_factory=dict)
    is_from_0_2_0: bool = False
    is_resumed: bool = False
    min_holdout_file_count: int = 0

    @classmethod
    def from_run(
        cls, dataset: Dataset, training_samples: Sequence[Sample], initial_record: "SplitRecord | None"
    ) -> "SplitRecord":
        """Create the record of a training run.

        Args:
            dataset: provides the train, val and test splits.
            training_samples: the samples that the run trains on, which need not be the train split.
            initial_record: the record of the model that the run starts from, if any.
        """
        fingerprints = {name: _compute_fingerprints(dataset.splits.get(name, ())) for name in MAIN_SPLITS}
        is_train_split = _get_paths(training_samples) == _get_paths(dataset.splits.get("train", ()))
        trained = fingerprints["train"] if is_train_split else _compute_fingerprints(training_samples)
        if initial_record:
            trained |= initial_record.trained
        return cls(fingerprints | {_TRAINED_KEY: trained})

    @property
    def trained(self) -> frozenset[bytes]:
        """The fingerprints of all images that trained this model, or a model that it was fine-tuned from."""
        return self.fingerprints.get(_TRAINED_KEY, frozenset())

    def get_splits(self, paths: Sequence[Path], split_names: Sequence[str]) -> dict[Path, str]:
        """Look up the recorded split of image files.

        Args:
            paths: the image files.
            split_names: the splits to search, in order of precedence.

        Returns:
            The split of each file that is in one of them. Any other file in `trained` is assigned to "train".
        """
        splits = dict.fromkeys(self.trained, "train")
        for name in reversed(split_names):
            splits |= dict.fromkeys(self.fingerprints.get(name, ()), name)
        if not splits:
            return {}
        return {path: split for path in paths if (split := splits.get(compute_fingerprint(path)))}

    def find_trained_paths(self, samples: Iterable[Sample]) -> set[Path]:
        """Return the paths of the `samples` whose fingerprints are in `trained`."""
        if not self.trained:
            return set()
        return {path for path in _get_paths(samples) if compute_fingerprint(path) in self.trained}

    def encode(self) -> dict[str, str] | None:
        """Serialize each non-empty fingerprint set as Base64. A record of release 0.2.0 is None.

        `trained` mostly equals the train split, so only their symmetric difference is stored.
        """
        if self.is_from_0_2_0:
            return None
        stored = self.fingerprints | {_TRAINED_KEY: self.trained ^ self.fingerprints.get("train", frozenset())}
        return {name: base64.b64encode(b"".join(sorted(values))).decode() for name, values in stored.items() if values}

    @classmethod
    def decode(cls, encoded: dict[str, str] | None) -> "SplitRecord":
        """Deserialize the result of `encode`."""
        if encoded is None:
            return cls(is_from_0_2_0=True)
        stored = {name: _decode_fingerprints(text) for name, text in encoded.items()}
        trained = stored.get(_TRAINED_KEY, frozenset()) ^ stored.get("train", frozenset())
        return cls(stored | {_TRAINED_KEY: trained})
