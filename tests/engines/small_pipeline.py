"""Saves a whole Flux pipeline, small and with random weights, in the folder that is named."""

import sys

from diffusers import AutoencoderKL, FlowMatchEulerDiscreteScheduler, FluxPipeline
from tokenizers import Tokenizer, models
from transformers import CLIPTextConfig, CLIPTextModel, PreTrainedTokenizerFast, T5Config, T5EncoderModel

from engines.small_flux import small_flux

transformer = small_flux()  # It seeds the rest too.
words = Tokenizer(models.WordLevel({"pad": 0, "unknown": 1}, "unknown"))
tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, pad_token="pad", model_max_length=8)
clip = CLIPTextConfig(
    vocab_size=2, hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=1,
    bos_token_id=1, eos_token_id=1,
)  # fmt: skip
pipeline = FluxPipeline(
    scheduler=FlowMatchEulerDiscreteScheduler(),
    vae=AutoencoderKL(block_out_channels=(4,), norm_num_groups=1, shift_factor=0.0, mid_block_add_attention=False),
    text_encoder=CLIPTextModel(clip),
    tokenizer=tokenizer,
    text_encoder_2=T5EncoderModel(T5Config(vocab_size=2, d_model=32, d_kv=8, d_ff=32, num_layers=1, num_heads=1)),
    tokenizer_2=tokenizer,
    transformer=transformer,
)
pipeline.save_pretrained(sys.argv[1])
