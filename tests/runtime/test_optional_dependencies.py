import pytest

from streamguard.errors import UsageError
from streamguard.runtime.optional_dependencies import require_extra


def test_error_names_the_extra_and_only_the_missing_packages():
    with pytest.raises(UsageError, match="anonymize extra: nonexistent_package not installed"):
        require_extra("anonymize", "numpy", "nonexistent_package", extra="anonymize")
