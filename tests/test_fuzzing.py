import pytest

from support.fuzzing import READERS, crashes


@pytest.mark.parametrize("reader", READERS)
def test_a_damaged_input_is_read_or_refused(reader, tmp_path):
    assert crashes(reader, tmp_path, 100) == {}
