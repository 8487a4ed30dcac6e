from tests.integration.conftest import lab

__all__ = ["lab"]
