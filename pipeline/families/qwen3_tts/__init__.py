"""Qwen3-TTS: a talker that turns text into codes, and a vocoder that turns codes into sound."""
