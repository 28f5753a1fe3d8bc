"""A Qwen-VL model, which reads prompts and references for a picture model."""

from inkmill.pipeline.networks.language.model import LanguageModel, Names
from inkmill.pipeline.networks.matrices import MatrixLoader
from inkmill.pipeline.networks.vision.config import EncoderConfig, ImageProcessor, Qwen3Config
from inkmill.pipeline.networks.vision.towers import Qwen3VisionTower, Qwen25VisionTower, VisionTower

_HEAD = "lm_head.weight"


class Encoder(LanguageModel):
    """A language model with a vision tower. Its head is loaded only if it `writes`."""

    def __init__(
        self,
        config: EncoderConfig,
        processor: ImageProcessor,
        loader: MatrixLoader,
        offload: bool = False,
        writes: bool = False,
    ) -> None:
        text = config.text_config
        weights = loader.weights
        self.tower: VisionTower
        if isinstance(config, Qwen3Config):
            self.tower = Qwen3VisionTower(config.vision_config, processor, weights, loader.device)
        else:
            self.tower = Qwen25VisionTower(config.vision_config, processor, weights, loader.device)
        head = _HEAD if writes and not config.tie_word_embeddings else None
        super().__init__(text, loader, Names(config.language_prefix, head=head), offload=offload)
        weights.skip(_HEAD, text.vocab_size, text.hidden_size, required=False)
        weights.finish()
