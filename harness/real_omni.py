"""Serves vLLM-Omni's own routes on a CPU, with only the model's engine replaced.

The command line, the pipeline's layout, request handling, prompts and replies are all the real package's.
This script imports nothing of inkmill's. It notes what reaches the engine in a file of JSON lines.
"""

import asyncio
import json
import os
import sys
from types import SimpleNamespace

THOUGHTS = ["A kite needs ", "a sky.</think>", "<recaption>A red kite.</recaption>"]
WORDS = ["It is ", "a kite."]
SPOKEN_TOKENS = 8


def main():
    import torch
    from PIL import Image
    from vllm.config import DeviceConfig, ModelConfig, VllmConfig
    from vllm.outputs import CompletionOutput
    from vllm_omni.diffusion.utils.prompt_utils import validate_prompt_sequence_lengths
    from vllm_omni.engine.async_omni_engine import AsyncOmniEngine
    from vllm_omni.engine.stage_init_utils import (
        build_stage0_input_processor,
        extract_stage_metadata_from_omni_stage_config,
    )
    from vllm_omni.entrypoints.async_omni import AsyncOmni
    from vllm_omni.entrypoints.cli.serve import OmniServeCommand
    from vllm_omni.entrypoints.openai import api_server
    from vllm_omni.errors import client_error_metadata
    from vllm_omni.model_executor.models.qwen3_tts.configuration_qwen3_tts import Qwen3TTSConfig
    from vllm_omni.outputs import OmniRequestOutput
    from vllm_omni.utils.tracking_parser import TrackingArgumentParser

    def note(**facts):
        with open(os.environ["ENGINE_NOTES"], "a") as file:  # noqa: PTH123
            print(json.dumps(facts, default=str), file=file)

    class Engine(AsyncOmniEngine):
        """Reads the layout of the stages as the real engine does, but starts none of them."""

        def _bootstrap_orchestrator(self, _timeout, started):
            stages = [extract_stage_metadata_from_omni_stage_config(stage) for stage in self.stage_configs]
            self.stage_metadata = stages
            self.default_sampling_params_list = [stage.default_sampling_params for stage in stages]
            self.stage_vllm_configs = [None] * len(stages)
            if stages[0].stage_type == "llm":  # A small model lends its tokenizer and its picture processor.
                model = ModelConfig(os.environ["LANGUAGE_MODEL"], max_model_len=16_384, enforce_eager=True)
                self.stage_vllm_configs[0] = VllmConfig(model, device_config=DeviceConfig("cpu"))
                self.input_processor = build_stage0_input_processor(self.stage_vllm_configs[0])
                self.input_processor.renderer.warmup = lambda *_, **__: None  # It only saves time later.
                self.output_processors = [SimpleNamespace(tokenizer=self.input_processor.tokenizer)]
            if stages[-1].final_output_type == "audio":
                self.supported_tasks = ("speech",)
                model.model = self.model
                model.hf_config = Qwen3TTSConfig.from_pretrained(self.model)
            started.set_result(None)

        def is_alive(self):
            return True

    class Omni(AsyncOmni):
        def _create_engine(self, **given):
            return Engine(**given)

        async def generate(
            self, prompt, request_id="", sampling_params_list=None, output_modalities=None, **_
        ):
            stages = self.resolve_sampling_params_list(sampling_params_list, allow_delta_coercion=True)
            pictures = prompt.get("mm_placeholders") or prompt.get("multi_modal_data") or {}
            pictures = pictures.get("image", [])
            shown = (
                "seed",
                "max_tokens",
                "temperature",
                "num_inference_steps",
                "guidance_scale",
                "true_cfg_scale",
            )
            note(
                pictures=len(pictures) if isinstance(pictures, list) else 1,
                information=prompt.get("additional_information"),
                stages=[
                    {name: getattr(stage, name, None) for name in (*shown, "extra_args")} for stage in stages
                ],
            )
            kinds = output_modalities or self.output_modalities
            if "audio" in kinds:
                outputs = self._speak(request_id, stages[0])
            elif "image" in kinds:
                outputs = self._draw(request_id, prompt, stages)
            else:
                outputs = self._write(request_id, WORDS)
            async for output in outputs:
                yield output

        async def _write(self, request_id, pieces):
            for piece in pieces:
                last = piece is pieces[-1]
                written = CompletionOutput(0, piece, [1], None, None, finish_reason="stop" if last else None)
                yield OmniRequestOutput(
                    request_id, None, [1, 2, 3], outputs=[written], finished=last, stage_id=0
                )

        async def _draw(self, request_id, prompt, stages):
            text = prompt.get("prompt", "")
            if len(stages) > 1:
                async for output in self._write(request_id, THOUGHTS):
                    yield output
            else:
                self._check_length(text)
            if "slowly" in text:
                try:
                    await asyncio.sleep(3)
                except asyncio.CancelledError:
                    note(ended="aborted")
                    raise
                note(ended="finished")
            size = (stages[-1].width or 96, stages[-1].height or 64)
            picture = Image.new("RGB", size, (stages[-1].seed % 256, 100, 200))
            yield OmniRequestOutput(
                request_id, images=[picture], final_output_type="image", stage_id=len(stages) - 1
            )

        def _check_length(self, text):
            """Refuse a long prompt as Qwen-Image-Edit's pipeline does, counting each word as a token."""
            try:
                mask = torch.ones(1, len(text.split()))
                validate_prompt_sequence_lengths(
                    mask, max_sequence_length=1024, supported_max_sequence_length=1024, error_context="in all"
                )
            except ValueError as error:
                status, _ = client_error_metadata(error)
                raise error if status else RuntimeError(str(error)) from None

        async def _speak(self, request_id, talker):
            tokens = min(talker.max_tokens, SPOKEN_TOKENS)
            reason = "length" if tokens == talker.max_tokens else "stop"
            sound = 0.25 * torch.sin(torch.arange(tokens * 1920) / 10)
            chunks = sound.chunk(2) if talker.output_kind.name == "DELTA" else [sound]
            for chunk in chunks:
                yield OmniRequestOutput(
                    request_id,
                    final_output_type="audio",
                    stage_id=1,
                    metrics={"stage_metrics": {"0": {"num_tokens_out": tokens, "finish_reason": reason}}},
                    _multimodal_output={"audio": chunk, "sr": torch.tensor(24_000)},
                )

    api_server.AsyncOmni = Omni
    parser = TrackingArgumentParser()
    OmniServeCommand().subparser_init(parser.add_subparsers(dest="subparser"))
    args = parser.parse_args(["serve", *sys.argv[1:]])
    args.model = args.model_tag
    asyncio.run(api_server.omni_run_server(args))


if __name__ == "__main__":
    main()
