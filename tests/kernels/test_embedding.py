import torch

from stretto.kernels.embedding import embed
from tests.kernels.levels import Levels


class TestEmbedding(Levels):
    cases = {
        "tokens": dict(tokens=[4, 0, 4, 9], width=17),
        "positions": dict(tokens=[9, 1], width=1025, learned=True, layout="sliced"),
        "transposed": dict(tokens=[3], width=8, learned=True, layout="transposed"),
        "no-tokens": dict(tokens=[], width=17),
    }
    model_cases = {"gpt2": dict(tokens=[7, 2, 5], width=768, learned=True)}

    def inputs(self, make, tokens, width, learned=False, layout="dense"):
        return dict(
            tokens=make.ints(tokens),
            token_table=make(10, width, layout=layout),
            positions=make.ints(range(1, len(tokens) + 1)),
            position_table=make(5, width, layout=layout) if learned else None,
        )

    call = staticmethod(embed)

    def definition(self, tokens, token_table, positions, position_table):
        return token_table[tokens] + (0 if position_table is None else position_table[positions])


def test_an_id_outside_the_table_reads_nothing(device):
    ids = torch.tensor([-1, 3], device=device)
    assert embed(ids, torch.ones(8, 4, device=device)[2:5], ids).isnan().all()
