import pytest
import torch
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from inkmill.pipeline.networks.language.sampling import Sampling, sample

LOGITS = 2 * torch.randn(1, 40, generator=torch.Generator().manual_seed(0))
DRAWS = 2000


@pytest.mark.parametrize("sampling", [Sampling(1.0), Sampling(0.6, 8, 0.95), Sampling(1.7, 30, 0.5)])
def test_tokens_have_the_chances_that_transformers_gives_them(sampling):
    scores = TemperatureLogitsWarper(sampling.temperature)(None, LOGITS)
    scores = TopKLogitsWarper(sampling.top_k)(None, scores)
    wanted = TopPLogitsWarper(sampling.top_p)(None, scores).softmax(1)[0]
    settings = torch.tensor([[*sampling, (draw + 0.5) / DRAWS] for draw in range(DRAWS)])
    tokens = sample(LOGITS.expand(DRAWS, -1), settings)
    assert (tokens.bincount(minlength=40) / DRAWS - wanted).abs().max() <= 1 / DRAWS


def test_a_greedy_row_takes_the_first_of_equals_beside_a_row_that_is_drawn():
    logits = torch.tensor([[0.0, 3, 3, 1], [0.0, 3, 2, 1]])
    settings = torch.tensor([[*Sampling(), 0.99], [*Sampling(1.0), 0.99]])
    assert sample(logits, settings).tolist() == [1, 0]
