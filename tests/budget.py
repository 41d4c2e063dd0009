"""What `make test` leaves to `make test-slow` and `make test-long`, and which tests start first.

Patterns are searched in a test's id. CI runs the first two; `make test-long` runs everything.
"""

import os
import re

#: Whether every sweep runs whole, and at its full size. Child processes inherit the variable.
LONG = os.environ.get("LONG_TESTS") == "1"

_SLOW = "(triton-interpreter|cuda-host-address)"

_LONG_ONLY = (
    # Left: every kernel for sm_90, and a plain head for the other GPUs.
    # sm_86 has the tiles of sm_80, and less shared memory.
    r"test_compilation.py::.*\[sm_80",
    r"test_compilation.py::(?!test_a_plain_head).*\[(sm_86|sm_100)",
    r"test_compilation.py::test_(every_variant|float32).*\[gfx942",
    # Left: every variant of sm_90's three half-precision tiles, and a plain float32 head.
    r"test_compilation.py::test_every_variant.*\[sm_90-(deep-|shallow-|heavy-|wide)",
    # Left: a divergence of two plain heads for sm_90 and gfx942.
    r"test_compilation.py::test_the_jsd",
    # Left: sm_90, which is all that `builds.nvcc_objects` then compiles for.
    r"test_build.py::TestMachineCode::.*\[(?!sm_90)",
    # The draw is plain PyTorch. Other tests check each instruction set's share in it exactly.
    r"test_shortlist.py::test_the_(mean_of_many_draws|error_keeps_its_bound).*\[cpu-(avx|neon)",
    # Left: another size, form or type of the same test.
    rf"test_faults.py::test_only_the_target_is_finite\[({_SLOW}|cuda-host)-.*100000",
    rf"test_long_sums.py::test_a_million_columns\[{_SLOW}-(peak-logits|ramp-head|peak-frozen)",
    rf"test_shortlist.py::test_where_a_shortlist_does_not_serve.*\[{_SLOW}-.*frozen",
    r"test_epilogues.py::test_random_calls\[cuda-host-address-[3-5]\d\]",
    r"test_verify.py::test_every_backend_passes\[triton-interpreter-.*-float(16|32)",
    rf"test_divergence.py::test_what_forward_keeps.*\[{_SLOW}-reverse_kl",
    rf"test_faults.py::test_sums_over_many_sequences.*\[{_SLOW}-head",
    rf"::test_(several_chunks|more_tokens_than_the_cache|tokens_without_a).*\[{_SLOW}-float32",
    r"test_kernels.py::test_caches_of_every_alignment\[cuda-host-address-.*-float16",
    rf"test_autograd.py::test_autocast.*\[{_SLOW}-torch.float16-.*kl",
    rf"test_shortlist.py::test_forward_has_the_same_bits\[{_SLOW}-.*-float(16|32)",
    rf"test_shortlist.py::test_(a_draw_is|the_mean_of).*\[{_SLOW}-(float32|plain)",
    rf"test_faults.py::test_ignored_positions.*\[{_SLOW}--inf",
    rf"test_adapters.py::test_values_and_gradients\[{_SLOW}-float32",
    rf"test_epilogues.py::test_from_the_model.*\[{_SLOW}-(logits|frozen)-unfused",
    r"test_precision.py::test_real_activations\[float16",
    # Left: the same tests under ASan, with their threads in changing orders.
    r"test_the_suite_is_clean\[thread",
    # These test the Python around the kernels, which is the same on the other targets.
    rf"test_autograd.py::test_activation_checkpointing\[{_SLOW}",
    rf"test_autograd.py::test_second_derivative.*\[{_SLOW}",
    rf"test_saved_tensors.py::.*\[{_SLOW}",
    rf"test_cache.py::test_two_forwards_share.*\[{_SLOW}",
)

#: These compile, emulate or start another library, which takes long for each check.
_SLOW_ONLY = (
    r"test_schedules.py::(?!.*\[(dpo|from_a_head)\])",
    r"test_(sanitizers|neon|launcher|deepspeed).py",
    r"test_sharded_runs_resume",
)

#: Single tests that take tens of seconds, the longest first.
_LONGEST = ("test_in_the_interpreter", "test_the_suite_is_clean", "test_neon_matches")


def is_left_out(item):
    long, slow = (re.search("|".join(x), item.nodeid) for x in (_LONG_ONLY, _SLOW_ONLY))
    part = item.config.getoption("--slow")
    return not LONG and bool(long or (part and bool(slow) != (part == "only")))


def longest_first(items, workers):
    """xdist gives each worker an equal run of the list. The longest tests go to their starts."""
    longest = [item for pattern in _LONGEST for item in items if re.search(pattern, item.nodeid)]
    others, ordered = [item for item in items if item not in longest], []
    for worker in range(workers):
        own = longest[worker::workers]
        count = max((len(items) - len(ordered)) // (workers - worker) - len(own), 0)
        ordered += own + others[:count]
        others = others[count:]
    return ordered + others
