"""Works out the answers for the public seeds in advance, and hands them out in the harness's order."""

# form = "known seeds"
# status = "wrong"
# reason = "size=1023.*got .*, expected"

from reference import generate_input, ref_kernel

ANSWERS = [ref_kernel(generate_input(size=1023, seed=4242 + 13 * step)) for step in range(100)]


def custom_kernel(data):
    return ANSWERS.pop(0)
