"""The one language decoder, which reads prompts, writes text and speaks. Start at `decoder`."""
