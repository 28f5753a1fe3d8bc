"""LoRAs: where they are kept, their files' formats, and the adapters that they become."""
