import math

import sympy
import torch
from hypothesis import given
from hypothesis import strategies as st

from evolve.evaluator.codegen.expressions import COL, ROW, position
from evolve.evaluator.codegen.indexing import contiguous, flatten, unflatten, variable


def evaluate(node, row):
    return row if node == ROW else eval(node.text.format(*(evaluate(each, row) for each in node.args)))


@given(st.lists(st.sampled_from([1, 2, 3, 4]), min_size=2, max_size=4), st.data())
def test_a_chain_of_views_finds_the_elements_that_torch_does(shape, data):
    tensor, views = torch.arange(math.prod(shape)).view(shape), []
    for _ in range(3):
        view = tensor.view(data.draw(st.permutations(tensor.shape)))
        view = view.permute(data.draw(st.permutations(range(len(shape)))))
        views.append(view := view[data.draw(st.integers(0, len(view) - 1)) :: data.draw(st.integers(1, 2))])
        tensor = view.clone(memory_format=torch.contiguous_format)
    offset = variable(ROW, tensor.numel())
    for view in reversed(views):
        offset = flatten(unflatten(offset, view.shape), view.stride(), view.storage_offset())
    assert [evaluate(position(offset), row) for row in range(tensor.numel())] == tensor.flatten().tolist()


def test_the_row_is_found_again_behind_a_reshape_with_a_size_that_varies():
    batch = sympy.Symbol("batch", integer=True, positive=True)
    row, col = variable(ROW, 32 * batch), variable(COL, 16 * 49)
    image, grouped = [batch, 512, 7, 7], [batch, 32, 16, 49]
    offset = flatten(unflatten(flatten([row, col], [16 * 49, 1]), image), contiguous(image))
    assert flatten(unflatten(offset, grouped), [32, 1, 0, 0]) == row
