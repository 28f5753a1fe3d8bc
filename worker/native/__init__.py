"""The backend that runs an engine on this machine's device."""
