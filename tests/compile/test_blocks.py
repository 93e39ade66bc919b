from torch import nn

from sagepatch.compile_patches.blocks import blocks_to_compile, find_blocks


class Block(nn.Module):
    def __init__(self, **more):
        super().__init__()
        self.mix, self.project = nn.Linear(4, 4), nn.Linear(4, 4)
        for name, module in more.items():
            setattr(self, name, module)


def stack(count, **more):
    return nn.ModuleList(Block(**more) for _ in range(count))


def test_any_name_in_the_models_order_with_side_stacks_last():
    model = Block(refiner=stack(1), strata=stack(5), tail=nn.Sequential(*stack(3)), norms=nn.ModuleList([nn.ReLU()]))
    assert find_blocks(model) == [*model.strata, *model.tail, *model.refiner]


def test_a_block_with_experts_is_one_block():
    model = Block(layers=stack(2, experts=stack(4)))
    assert find_blocks(model) == list(model.layers)


def test_blocks_deep_in_a_unet():
    levels = [nn.Sequential(nn.Conv2d(4, 4, 1), Block(inner=stack(2))) for _ in range(2)]
    assert find_blocks(Block(down=nn.ModuleList(levels))) == [*levels[0][1].inner, *levels[1][1].inner]


def test_a_shared_block_counts_once_and_a_plain_model_has_none():
    shared = Block()
    assert find_blocks(Block(a=nn.ModuleList([shared]), b=nn.ModuleList([shared]))) == [shared]
    assert find_blocks(Block()) == []


def test_a_short_first_stack_stays_first():
    model = Block(double_blocks=stack(1), single_blocks=stack(6))
    assert find_blocks(model) == [*model.double_blocks, *model.single_blocks]


def test_a_side_stack_is_compiled_unless_it_is_a_small_part_of_the_model():
    deep, shallow = (Block(refiner=stack(4), layers=stack(count)) for count in (30, 8))
    assert blocks_to_compile(deep) == list(deep.layers) and blocks_to_compile(shallow) == find_blocks(shallow)
