import pytest

import fusedlm


@pytest.fixture
def monkey_patches():
    """Undoes what the test leaves patched for the whole process."""
    yield
    fusedlm.remove_monkey_patch()
