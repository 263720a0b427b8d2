from pathlib import Path

import numpy as np
import pytest
import scipy.io
import scipy.sparse as sp

from tilery import sparse

SPMV = "eval 'y(i) = A(i,j) * x(j)'"
A = np.array([[1.0, 0, 2], [0, 0, 3]])


@pytest.fixture(autouse=True)
def _files(cli):
    scipy.io.mmwrite("a.mtx", sp.coo_array(A))
    scipy.io.mmwrite("column.mtx", np.array([[1.0], [2], [3]]))
    np.save("x.npy", [1.0, 2, 3])
    Path("bad.mtx").write_text("%%MatrixMarket matrix coordinate real general\n1 1 1\n1 1 x\n")


def test_with_no_inputs_it_prints_the_c(cli):
    source = cli(f"{SPMV} -f A=csr --dtype float32")
    assert "A1_crd" in source and "float" in source
    assert cli(f"{SPMV} -f A=csr --dtype float32 --json")["text"].strip() == source.strip()


@pytest.mark.parametrize("x", ["x.npy", "column.mtx"])
def test_files_in_and_out(cli, x):
    assert "wrote y to y.mtx" in cli(f"{SPMV} -f A=csr -i A=a.mtx -i x={x} -o y=y.mtx")
    assert scipy.io.mmread("y.mtx").tolist() == [[7], [9]]
    assert sparse.read("y.mtx").shape == (2,)


def test_a_sparse_result_and_a_scalar(cli):
    report = cli("eval 'B(j,i) = s * A(i,j)' s=2 -f B=dcsr -i A=a.mtx -o B=b.tns.gz --json")
    assert report["results"] == {"B": {"dtype": "float64", "shape": [3, 2], "format": "dcsr", "nnz": 3}}
    assert sparse.read("b.tns.gz").to_dense().tolist() == (2 * A.T).tolist()


def test_without_an_output_it_prints_the_result(cli):
    assert "y(1) = 9.0" in cli(f"{SPMV} -i A=a.mtx -i x=x.npy -t interpreter")
    assert "total = 6.0" in cli("eval 'total = target(i,j)' -i target=a.mtx")


@pytest.mark.parametrize(
    "line, message",
    [
        ("eval 'y(i) = A(i,j) * '", "column 16"),
        (f"{SPMV} -f A=csx", "not a format"),
        (f"{SPMV} -f B=csr", "no tensor named B"),
        (f"{SPMV} --dtype float16", "float16"),
        (f"{SPMV} -i A=a.mtx", "x needs a file"),
        (f"{SPMV} -o y=y.npy", "A needs a file"),
        (f"{SPMV} -i A=bad.mtx -i x=x.npy", "bad.mtx, line 3"),
        (f"{SPMV} -i A=none.mtx -i x=x.npy", "cannot read none.mtx"),
        (f"{SPMV} -i A=x.npy -i x=x.npy", "needs 2 axes"),
        (f"{SPMV} -i A=a.mtx -i x=x.npy -o y=y.txt", "no kind of file"),
        (f"{SPMV} -i A=a.mtx -i x=x.npy -o A=b.mtx", "no result named A"),
        ("eval 'y(j) = A(i,j) * x(i)' -i A=a.mtx -i x=x.npy", "the index i"),
        ("eval 'y(i) = s * x(i)' s=big -i x=x.npy", "must be a number"),
    ],
)
def test_a_wrong_call(cli, line, message):
    assert message in cli(line, status=2)
