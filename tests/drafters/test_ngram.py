import pytest

from specdec import NGram
from specdec.testing import tiny_target
from specdec.testing.reference import reference_draft


@pytest.mark.parametrize(
    ("tokens", "expected"),
    [
        ([1, 2, 3, 4, 5, 6, 2], [3, 4, 5]),
        ([1, 2, 7, 7, 7, 9, 2, 8, 8, 8, 1, 2], [7, 7, 7]),  # the longer match, though older
        ([2, 7, 7, 7, 2, 8, 8, 8, 2], [8, 8, 8]),  # of equals, the later
        ([5, 1, 2, 1], [2, 1, 2]),  # a loop goes on
        ([3, 0], []),  # padding is zeros, and is no match
        ([4], []),
    ],
)
def test_drafts_are_what_followed_the_best_match(tokens, expected):
    draft = reference_draft(tiny_target(layers=1), NGram(), tokens, 3)
    assert draft.tokens[draft.valid].tolist() == expected
