import resource

from vllm_pti.engine.frames import with_stack_room


def page_faults(depth):
    """Of a thousand calls, made `depth` frames further down."""
    if depth:
        return page_faults(depth - 1)
    before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
    for _ in range(1000):
        (lambda: (lambda: (lambda: None)())())()
    return resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before


def test_calls_below_a_hook_map_no_memory_at_any_depth():
    @with_stack_room
    def hook(depth):
        return page_faults(depth)

    assert max(map(hook, range(300))) < 100
