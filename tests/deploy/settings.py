import os
from unittest import mock

from inkmill.infra.settings import Settings
from inkmill.infra.settings.section import ENV_PREFIX


def settings_from(environment):
    """What a process would make of this environment. A misspelt name, which it would ignore, fails here."""
    ours = {name.removeprefix(ENV_PREFIX).lower() for name in environment if name.startswith(ENV_PREFIX)}
    assert ours <= set(Settings.model_fields)
    with mock.patch.dict(os.environ, environment, clear=True):
        return Settings()
