from inkmill.pipeline.families.qwen3_tts.model import Qwen3Tts

__all__ = ["Qwen3Tts"]
