"""`pytorch_model.bin` files, recorded from torch itself."""

import pickle
import shutil
import zipfile

import jax.numpy as jnp
import numpy as np
import pytest

from specdec.checkpoints import load_drafter
from specdec.checkpoints.pickles import read_pickle
from tests.checkpoints.helpers import assert_same_weights, refused, write
from tests.parity import loaded
from tests.parity.recordings import FIXTURES, untidy

FORMS = [FIXTURES / "awkward_zip.bin", FIXTURES / "awkward_legacy.bin"]


@pytest.mark.parametrize("path", FORMS, ids=lambda path: path.stem)
def test_views_parameters_and_types(path):
    matrix = untidy("matrix", (4, 6))
    expected = {
        "matrix": matrix,
        "transposed": matrix.T,
        "window": matrix[1:3, 2::2],
        "parameter": matrix,
        "half": matrix.astype(np.float16),
        "bfloat": matrix.astype(jnp.bfloat16),
        "positive": matrix > 0,
        "count": np.array(7),
    }
    tensors = read_pickle(path)
    assert tensors.keys() == expected.keys()
    for name, tensor in expected.items():
        np.testing.assert_array_equal(tensors[name], tensor, err_msg=name, strict=True)


def test_eagle_loads_as_it_is_published(tmp_path):
    (write(tmp_path, "eagle1") / "model.safetensors").unlink()
    shutil.copy(FIXTURES / "eagle1.bin", tmp_path / "pytorch_model.bin")
    target, expected = loaded.pair("eagle1")
    assert_same_weights(load_drafter(tmp_path, target)[0], expected)


@pytest.mark.parametrize("zipped", [True, False])
def test_pickled_code_is_not_run(zipped, tmp_path):
    path, witness = tmp_path / "pytorch_model.bin", tmp_path / "witness"

    class MakesAFile:
        def __reduce__(self):
            return open, (str(witness), "w")

    data = pickle.dumps({"fc.weight": MakesAFile()})
    if zipped:
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr("model/data.pkl", data)
    else:
        path.write_bytes(data)
    with refused("open", "never run"):
        read_pickle(path)
    assert not witness.exists()


@pytest.mark.parametrize("path", FORMS, ids=lambda path: path.stem)
def test_a_file_cut_anywhere_is_refused(path, tmp_path):
    data, cut = path.read_bytes(), tmp_path / "pytorch_model.bin"
    for length in range(0, len(data), 13):
        cut.write_bytes(data[:length])
        with refused("pytorch_model.bin"):
            read_pickle(cut)


def test_a_tensor_cannot_reach_beyond_its_storage(tmp_path):
    with zipfile.ZipFile(FORMS[0]) as whole, zipfile.ZipFile(tmp_path / "short.bin", "w") as short:
        for name in whole.namelist():
            short.writestr(name, whole.read(name)[: 8 if name.endswith("data/0") else None])
    with refused("short.bin"):
        read_pickle(tmp_path / "short.bin")
