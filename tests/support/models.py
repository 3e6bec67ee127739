"""Small real models with random weights, and a tokenizer for them."""

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

WORDS = ["<pad>", "<end>", "abcdef", *(f"w{number}" for number in range(197))]
PROMPTS = ["w5 w6 w7 w8 w9", "w20", "w30 w31 w32"]
SPECIAL = {"vocab_size": len(WORDS), "pad_token_id": 0, "eos_token_id": 1, "bos_token_id": 1}
_WHISPER = {"layers": 1, "attention_heads": 2, "ffn_dim": 16}


def tokenizer():
    words = Tokenizer(models.WordLevel({word: at for at, word in enumerate(WORDS)}, unk_token="abcdef"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="<pad>", eos_token="<end>", padding_side="left",
        model_input_names=["input_ids", "attention_mask"],
    )  # fmt: skip


def padded(prompts=PROMPTS, device="cpu"):
    return tokenizer()(prompts, return_tensors="pt", padding=True).to(device)


def _built(cls, config):
    torch.manual_seed(0)
    return cls(config).eval()


def gpt2():
    config = transformers.GPT2Config(n_embd=32, n_layer=2, n_head=2, initializer_range=0.3, **SPECIAL)
    return _built(transformers.GPT2LMHeadModel, config)


def llama():
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    return _built(
        transformers.LlamaForCausalLM, transformers.LlamaConfig(initializer_range=0.3, **sizes, **SPECIAL)
    )


def t5():
    config = transformers.T5Config(
        d_model=32, d_ff=64, d_kv=16, num_layers=2, num_heads=2, decoder_start_token_id=0, **SPECIAL
    )
    return _built(transformers.T5ForConditionalGeneration, config)


def classifier():
    config = transformers.DistilBertConfig(
        dim=32, hidden_dim=64, n_layers=2, n_heads=2, initializer_range=0.3, **SPECIAL
    )
    return _built(transformers.DistilBertForSequenceClassification, config)


def whisper():
    """It hears 16 frames at a time. Tokens from 150 on are its special ones, and from 161 on its timestamps."""
    sizes = {f"{part}_{name}": size for part in ("encoder", "decoder") for name, size in _WHISPER.items()}
    config = transformers.WhisperConfig(
        d_model=16, num_mel_bins=4, max_source_positions=8, max_target_positions=16, init_std=0.3,
        decoder_start_token_id=150, begin_suppress_tokens=None, **sizes, **SPECIAL,
    )  # fmt: skip
    model = _built(transformers.WhisperForConditionalGeneration, config)
    model.generation_config = transformers.GenerationConfig(
        decoder_start_token_id=150, pad_token_id=0, eos_token_id=1, max_length=10, is_multilingual=True,
        lang_to_id={"<|en|>": 151, "<|fr|>": 152}, task_to_id={"transcribe": 153, "translate": 154},
        no_timestamps_token_id=160, alignment_heads=[[0, 0]],
    )  # fmt: skip
    return model


def with_lora(model, **options):
    import peft

    settings = peft.LoraConfig(r=2, init_lora_weights=False, **options)
    return peft.get_peft_model(model, settings).eval()
