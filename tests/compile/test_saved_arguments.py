import torch

from sagepatch.compile_patches.saved_arguments import SavedArguments


def block(streams):
    streams[0] = streams[0].add_(1) * 2
    streams.append(streams[0])


def test_the_caller_sees_one_call_after_a_repeat_and_none_after_a_rewind():
    first = torch.ones(1)
    streams = [first]
    saved = SavedArguments((streams,), {})
    block(streams)
    block(*saved.restored()[0])
    assert [x.item() for x in streams] == [4, 4]
    saved.rewind()
    assert len(streams) == 1 and streams[0] is first and first.item() == 1


def test_a_rewind_undoes_a_repeat_that_alone_wrote_to_its_arguments():
    first = torch.ones(1)
    saved = SavedArguments(([first],), {})
    block(*saved.restored()[0])
    saved.rewind()
    assert first.item() == 1


def test_only_what_was_written_to_is_copied_a_second_time():
    written, read = torch.ones(1), torch.ones(1)
    saved = SavedArguments((written, read), {})
    written.add_(1)
    first, second = saved.restored()[0], saved.restored()[0]
    assert first[0] is not second[0] and first[1] is second[1] is not read
