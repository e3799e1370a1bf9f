import pickle

import pytest
import torch

from reloom import ReloomError
from reloom.kernels.arrays import from_torch, to_torch
from reloom.tensor.dtypes import BY_NAME

VIEWS = {
    "whole": lambda t: t,
    "transposed": lambda t: t[1].T,
    "permuted": lambda t: t.permute(2, 0, 1),
    "stepped": lambda t: t[1:, ::2, 3:],
    "expanded": lambda t: t[0, 2].expand(4, -1),
    "scalar": lambda t: t[1, 2, 3],
    "empty": lambda t: t[:, :0],
}


@pytest.mark.parametrize("name", BY_NAME)
def test_every_dtype_and_view_keeps_its_values(name):
    whole = (2.0 ** (torch.arange(105) % 7)).view(3, 7, 5).to(getattr(torch, name))
    for view in VIEWS.values():
        tensor = view(whole)
        lazy = pickle.loads(pickle.dumps(from_torch(tensor)))
        assert lazy.dtype.name == name
        assert lazy.read().astype(complex).tolist() == tensor.to(torch.complex128).tolist()
        back = to_torch(lazy)
        assert (back.dtype, back.shape, back.tolist()) == (tensor.dtype, tensor.shape, tensor.tolist())


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_a_parameter_is_viewed_and_not_copied(view):
    parameter = torch.nn.Parameter(torch.randn(3, 7, 5))
    lazy = from_torch(view(parameter))
    parameter.data.mul_(2)
    assert torch.equal(to_torch(lazy), view(parameter))


def test_tensors_without_readable_values_are_refused():
    for tensor in torch.eye(2, device="meta"), torch.eye(2).to_sparse(), torch.eye(2, dtype=torch.complex128):
        with pytest.raises(ReloomError, match="no values"):
            from_torch(tensor)
