"""Qwen's vision-language models, as the encoders of prompts and references."""
