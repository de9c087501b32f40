"""An export takes seconds, so most run only under the Hypothesis profile `thorough`, as in `make test-export`."""

import pytest
from hypothesis import settings

IS_THOROUGH = settings().max_examples > settings.get_profile("quick").max_examples
thorough = pytest.mark.skipif(not IS_THOROUGH, reason="run `make test-export`")
