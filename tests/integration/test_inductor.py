"""torch.compile's default back end, which needs a C++ compiler, around our operators."""

import torch
from support.layer import Layer, assert_same_training_step

from longattn import Window


def test_inductor_gives_eager_results_at_other_lengths():
    torch.compiler.reset()
    layer = Layer(Window(5, 2, [1, 2]))
    compiled = torch.compile(layer, fullgraph=True, dynamic=True)
    for length in 20, 150:
        assert_same_training_step(compiled, layer, length, "cpu")
