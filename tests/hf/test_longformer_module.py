"""`compat.longformer.LongformerSelfAttention` against a dense float64 statement of its rules."""

import copy
from types import SimpleNamespace

import pytest
import torch
from support.models import assert_same

from longattn.compat.longformer import LongformerSelfAttention

HEADS, HIDDEN, REACH = 3, 24, 3
PROJECTIONS = ("query", "key", "value", "query_global", "key_global", "value_global")


def make_module(**changes):
    settings = {
        "hidden_size": HIDDEN,
        "num_attention_heads": HEADS,
        "attention_probs_dropout_prob": 0.0,
        "attention_window": [9, REACH],
        "attention_dilation": [1, 1],
        "attention_mode": "tvm",
        "autoregressive": False,
    }
    torch.manual_seed(0)
    return LongformerSelfAttention(SimpleNamespace(**settings | changes), layer_id=1)


#: With heads of size 8, up to four global tokens do without projecting every token.
GLOBALS = {"none": [], "few": [4, 5, 20], "many": [4, 5, 9, 10, 20, 28]}
few_and_many = pytest.mark.parametrize("amount", ["few", "many"])


def make_inputs(amount="few"):
    """Samples with no, one and several global tokens, padded at either end, and one of padding."""
    hidden = 2 * torch.randn(4, 29, HIDDEN, generator=torch.Generator().manual_seed(1))
    signs = torch.zeros(4, 29)
    signs[1, -6:] = signs[2, :2] = signs[3] = -10000
    if GLOBALS[amount]:
        signs[1, 0] = signs[2, GLOBALS[amount]] = 10000
    return hidden, signs


def dense_attention(module, suffix, hidden, visible):
    query, key, value = (
        getattr(module, name + suffix)(hidden).unflatten(-1, (HEADS, -1)).transpose(1, 2)
        for name in PROJECTIONS[:3]
    )
    scores = (query @ key.mT / query.shape[-1] ** 0.5).masked_fill(~visible, -1e30)
    return ((scores.softmax(-1) * visible) @ value).transpose(1, 2).flatten(2)


def reference(module, hidden, signs, dilation, causal):
    positions = torch.arange(hidden.shape[1])
    distance = positions - positions[:, None]
    steps = torch.tensor(dilation).expand(HEADS)[:, None, None]
    in_window = (distance % steps == 0) & (distance.abs() <= REACH * steps)
    allowed = (signs >= 0)[:, None, None, :] & ((distance <= 0) | (not causal))
    local_sight = allowed & (in_window | (signs > 0)[:, None, None, :])
    output = dense_attention(module, "", hidden, local_sight) * (signs == 0)[..., None]
    if (signs > 0).any():
        output = (
            output + dense_attention(module, "_global", hidden, allowed) * (signs > 0)[..., None]
        )
    return output


def differentiate(module, function, hidden):
    hidden = hidden.clone().requires_grad_()
    output = function(hidden)
    noise = torch.randn(output.shape, generator=torch.Generator().manual_seed(2))
    (output * noise).sum().backward()
    found = {name: p.grad for name, p in module.named_parameters() if p.grad is not None}
    found |= {"output": output.detach(), "hidden": hidden.grad}
    return {name: tensor.float() for name, tensor in found.items()}


@pytest.mark.parametrize("weights", [False, True], ids=["fused", "with weights"])
@pytest.mark.parametrize("amount", GLOBALS)
@pytest.mark.parametrize("causal", [False, True], ids=["both ways", "causal"])
@pytest.mark.parametrize("dilation", [1, 2, [1, 2, 3]], ids=str)
def test_matches_dense_attention(dilation, causal, amount, weights, launches):
    module = make_module(attention_dilation=[1, dilation], autoregressive=causal)
    exact = copy.deepcopy(module).double()
    hidden, signs = make_inputs(amount)
    assert_same(
        differentiate(module, lambda x: module(x, signs, output_attentions=weights)[0], hidden),
        differentiate(
            exact, lambda x: reference(exact, x, signs, dilation, causal), hidden.double()
        ),
    )
    assert launches


@pytest.mark.parametrize("token", [3, 5, 12])
@few_and_many
def test_autoregressive_mode_never_sees_the_future(amount, token):
    module = make_module(attention_dilation=[1, [1, 2, 3]], autoregressive=True)
    hidden, signs = make_inputs(amount)
    module(hidden.requires_grad_(), signs)[0][:, : token + 1].sum().backward()
    assert not hidden.grad[:, token + 1 :].any()
    assert hidden.grad[:3, token].any(dim=-1).all()


@pytest.mark.parametrize("weights", [False, True])
@pytest.mark.parametrize("causal", [False, True])
@few_and_many
def test_padding_gives_zeros_and_its_contents_have_no_effect(amount, causal, weights):
    module = make_module(autoregressive=causal)
    hidden, signs = make_inputs(amount)
    poisoned = hidden.masked_fill((signs < 0)[..., None], torch.nan)
    output = module(poisoned, signs, output_attentions=weights)[0]
    assert_same(output, module(hidden, signs)[0])
    assert not output[signs < 0].any()


@pytest.mark.parametrize("weights", [False, True])
@pytest.mark.parametrize("causal", [False, True])
@few_and_many
def test_dropout_is_unbiased_and_off_in_eval(amount, causal, weights):
    module = make_module(attention_probs_dropout_prob=0.25, autoregressive=causal)
    hidden, signs = (tensor[2:3] for tensor in make_inputs(amount))
    with torch.no_grad():
        expected = module.eval()(hidden, signs)[0]
        assert_same(expected, make_module(autoregressive=causal)(hidden, signs)[0])
        many = hidden.expand(400, -1, -1), signs.expand(400, -1)
        draws = module.train()(*many, output_attentions=weights)[0]
    spread = draws.std(dim=0)[2:]
    assert spread.min() > 1e-4
    assert ((draws.mean(dim=0) - expected[0])[2:].abs() < 5 * spread / 400**0.5).all()


class Adapted(torch.nn.Linear):
    def forward(self, states):
        return 3 * super().forward(states)


@pytest.mark.parametrize("name", ["key_global", "value_global"])
@pytest.mark.parametrize("how", ["subclass", "hook", "forward"])
def test_customised_global_projection_is_called(name, how):
    module = make_module()
    layer = getattr(module, name)
    if how == "subclass":
        layer.__class__ = Adapted
    elif how == "hook":
        layer.register_forward_hook(lambda layer, inputs, output: 3 * output)
    else:
        layer.forward = lambda states: 3 * torch.nn.Linear.forward(layer, states)
    hidden, signs = make_inputs()
    assert_same(module(hidden, signs)[0], reference(module, hidden, signs, 1, False))


def test_mask_forms_and_short_inputs():
    module = make_module()
    hidden, signs = make_inputs()
    expected = module(hidden, signs)[0]
    assert torch.equal(module(hidden, signs[:, None, None, :])[0], expected)
    assert torch.equal(module(hidden, signs.sign().long())[0], expected)
    assert_same(module(hidden)[0][0], expected[0])
    assert_same(module(hidden[:, :1])[0], module.value(hidden[:, :1]))
    assert module(hidden[:, :0], signs[:, :0])[0].shape == (4, 0, HIDDEN)


def test_state_dict_has_the_original_names():
    names = [f"{name}.{kind}" for name in PROJECTIONS for kind in ("weight", "bias")]
    assert list(make_module().state_dict()) == names


@pytest.mark.parametrize(
    "changes",
    [
        {"hidden_size": 25},
        {"attention_mode": "sliding_chunks_no_overlap"},
        {"attention_window": [4, 0]},
        {"attention_window": [4]},
        {"attention_dilation": [1, [1, 2]]},
        {"attention_dilation": [1, 0]},
    ],
    ids=str,
)
def test_bad_configuration_is_named(changes):
    with pytest.raises(ValueError, match=next(iter(changes)).removeprefix("attention_")):
        make_module(**changes)


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"attention_mask": torch.ones(4, 29, dtype=torch.bool)}, TypeError),
        ({"attention_mask": torch.zeros(4, 1, 29, 29)}, ValueError),
        ({"attention_mask": torch.zeros(4, 28)}, ValueError),
        ({"head_mask": torch.ones(HEADS)}, ValueError),
        ({"encoder_hidden_states": torch.ones(4, 5, HIDDEN)}, ValueError),
    ],
)
def test_bad_argument_is_named(options, error):
    with pytest.raises(error, match=next(iter(options))):
        make_module()(make_inputs()[0], **options)
