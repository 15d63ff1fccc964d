"""What a real notebook defines runs in a process that has never seen its cells."""

import pickle

import numpy as np
import pytest


def test_kernels_and_helpers_of_any_cell_pickle(notebook):
    notebook.run("%%time\ndef triple(v):\n    return 3 * v\n")
    notebook.run("def negative(v):\n    return -v\n")
    notebook.run("""
        @pk.kernel
        def sent(out, function: pk.Const):
            out[pk.global_id(0)] = function(triple(pk.global_id(0)))  # from a cell
    """)
    notebook.run(
        "import cloudpickle, pathlib\npathlib.Path('sent').write_bytes(cloudpickle.dumps((sent, negative)))"
    )
    kernel, function = pickle.loads((notebook.folder / "sent").read_bytes())
    kernel.launch(3, out := np.zeros(3), function)
    assert out.tolist() == [0, -3, -6]
    with pytest.raises(IndexError, match="# from a cell"):
        kernel.launch(4, out, function)
