"""Each common transformers pipeline answers two people, with a tiny model that is made in the job.

A decision is a row of a model's call, so a stand-in between each pipeline and its model states the truth.
"""

# tracker: none
# cuda: yes
# fields: tokens logits logits_per_image last_hidden_state pred_boxes start_logits

import json
from pathlib import Path

import numpy as np
import torch
import transformers as tf
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers

import tracebench
from office import DEVICE, decided, run

WORDS = ["<pad>", "<end>", "<mask>", "<image>", "late", "paid", "twice", "never", "who", "|"]
TOKENS = {"vocab_size": len(WORDS), "pad_token_id": 0, "eos_token_id": 1, "bos_token_id": 1}
SMALL = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
TEXT = {**SMALL, **TOKENS, "initializer_range": 0.5}
SIGHT = {**SMALL, "image_size": 8, "patch_size": 4, "initializer_range": 0.5}
LABELS = {"contradiction": 0, "entailment": 1}
SQUARE = {"height": 8, "width": 8}
TEXTS = ["paid late", "never paid twice"]
PICTURES = [Image.fromarray(np.random.randint(0, 255, (8, 8, 3), "uint8")) for _ in range(2)]
CLIPS = [np.random.randn(2400).astype("float32") for _ in range(2)]
FIELDS = ("logits", "logits_per_image", "last_hidden_state", "pred_boxes", "start_logits")


class Witness:
    """Passes every call on to a model, and states what it answered."""

    def __init__(self, model):
        self.model, self.subject = model, None

    def __getattr__(self, name):
        return getattr(self.model, name)

    def __call__(self, **inputs):
        result = self.model(**inputs)
        decided([self.subject], [{name: result[name].tolist() for name in FIELDS if name in result}])
        return result

    def generate(self, *given, **inputs):
        result = self.model.generate(*given, **inputs)
        rows = result if isinstance(result, torch.Tensor) else result["sequences"]
        is_continued = isinstance(self.model, tf.LlamaForCausalLM)
        start = inputs["input_ids"].shape[1] if is_continued else 0
        decided([self.subject], [{"tokens": rows[:, start:].tolist()}])
        return result


def words():
    split = Tokenizer(models.WordLevel({word: at for at, word in enumerate(WORDS)}, unk_token="who"))
    split.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    special = {"pad_token": "<pad>", "eos_token": "<end>", "mask_token": "<mask>"}
    names = ["input_ids", "attention_mask"]
    return tf.PreTrainedTokenizerFast(tokenizer_object=split, model_input_names=names, **special)


def ask(task, model, inputs, *arguments, **options):
    if task not in tf.pipelines.SUPPORTED_TASKS:  # transformers 5 has fewer than 4.
        return
    names = options.keys() & {"tokenizer", "image_processor", "feature_extractor", "processor"}
    pipeline = tf.pipeline(task, model.eval(), device=DEVICE, **{name: options.pop(name) for name in names})
    pipeline.model = witness = Witness(model)
    for witness.subject, each in zip(
        (f"{task}-{type(model).__name__}-{n}" for n in "ab"), inputs, strict=True
    ):
        with tracebench.subjects(witness.subject):
            print(
                task,
                json.dumps(pipeline(each, *arguments, **options), default=lambda x: np.array(x).tolist()),
            )


def read():
    def bert(task, cls, inputs, *arguments):
        config = tf.BertConfig(id2label=dict(enumerate(LABELS)), label2id=LABELS, **TEXT)
        ask(task, cls(config), inputs, *arguments, tokenizer=words())

    bert("text-classification", tf.BertForSequenceClassification, TEXTS)
    bert("zero-shot-classification", tf.BertForSequenceClassification, TEXTS, ["late", "paid"])
    bert("token-classification", tf.BertForTokenClassification, TEXTS)
    bert("fill-mask", tf.BertForMaskedLM, [f"{each} <mask>" for each in TEXTS])
    bert("feature-extraction", tf.BertModel, TEXTS)
    bert(
        "question-answering", tf.BertForQuestionAnswering, [{"question": "who", "context": x} for x in TEXTS]
    )
    writing = {"tokenizer": words(), "max_new_tokens": 4}
    ask("text-generation", tf.LlamaForCausalLM(tf.LlamaConfig(**TEXT)), TEXTS, **writing)
    t5 = tf.T5Config(d_model=8, d_ff=8, d_kv=4, num_layers=1, num_heads=2, decoder_start_token_id=0, **TOKENS)
    for task in ("summarization", "translation"):
        ask(task, tf.T5ForConditionalGeneration(t5), TEXTS, **writing)


def look():
    def see(task, model, **options):
        ask(task, model, PICTURES, **{"image_processor": tf.ViTImageProcessor(size=SQUARE), **options})

    see("image-classification", tf.ViTForImageClassification(tf.ViTConfig(**SIGHT)))
    yolos = tf.YolosConfig(**SIGHT | {"image_size": [8, 8]}, num_detection_tokens=2)
    boxes = tf.YolosImageProcessor(do_resize=False, do_pad=False)
    see("object-detection", tf.YolosForObjectDetection(yolos), image_processor=boxes, threshold=0)
    segformer = tf.SegformerConfig(depths=[1] * 4, hidden_sizes=[8] * 4, num_attention_heads=[1] * 4)
    masks = tf.SegformerImageProcessor(size={"height": 32, "width": 32})
    see("image-segmentation", tf.SegformerForSemanticSegmentation(segformer), image_processor=masks)
    both = {"text_config": TEXT, "vision_config": SIGHT}
    clip = tf.CLIPModel(tf.CLIPConfig(projection_dim=4, **both))
    see("zero-shot-image-classification", clip, tokenizer=words(), candidate_labels=["late", "paid"])
    seen = {**TEXT, "encoder_hidden_size": 8, "sep_token_id": 1}
    blip = tf.BlipForConditionalGeneration(tf.BlipConfig(text_config=seen, vision_config=SIGHT))
    Path("words.txt").write_text("\n".join(["[PAD]", "[SEP]", "[CLS]", "[UNK]", "[MASK]", *WORDS[5:]]))
    captions = tf.BlipProcessor(tf.BlipImageProcessor(size=SQUARE), tf.BertTokenizer("words.txt"))
    ask("image-text-to-text", blip, PICTURES, processor=captions, text="who paid", max_new_tokens=4)
    see("image-to-text", blip, tokenizer=words(), max_new_tokens=4)


def listen():
    layers = {"conv_dim": [4], "conv_stride": [400], "conv_kernel": [400], "num_conv_pos_embedding_groups": 2}
    waves, raw = tf.Wav2Vec2Config(**layers, **TEXT), {"feature_extractor": tf.Wav2Vec2FeatureExtractor()}
    ask("audio-classification", tf.Wav2Vec2ForSequenceClassification(waves), CLIPS, **raw)
    Path("letters.json").write_text(json.dumps({word: at for at, word in enumerate(WORDS)}))
    letters = tf.Wav2Vec2CTCTokenizer("letters.json")
    ask("automatic-speech-recognition", tf.Wav2Vec2ForCTC(waves), CLIPS, tokenizer=letters, **raw)

    special = ["<|endoftext|>", "<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]
    Path("sounds.json").write_text(json.dumps({word: at for at, word in enumerate([*"abcd", *special])}))
    Path("merges.txt").write_text("#version: 0.2\n")
    sounds = tf.WhisperTokenizer("sounds.json", "merges.txt", additional_special_tokens=special)
    ids = {"pad_token_id": 4, "eos_token_id": 4, "bos_token_id": 4, "decoder_start_token_id": 5}
    sizes = {f"{part}_{name}": 2 for part in ("encoder", "decoder") for name in ("layers", "attention_heads")}
    config = tf.WhisperConfig(
        vocab_size=20, d_model=8, num_mel_bins=4, max_source_positions=50, init_std=0.3, **sizes, **ids
    )
    whisper = tf.WhisperForConditionalGeneration(config)
    whisper.generation_config = tf.GenerationConfig(
        lang_to_id={"<|en|>": 6}, task_to_id={"transcribe": 7}, no_timestamps_token_id=8, **ids
    )
    mels = tf.WhisperFeatureExtractor(feature_size=4, chunk_length=1)
    hearing = {"tokenizer": sounds, "feature_extractor": mels, "generate_kwargs": {"max_new_tokens": 4}}
    ask("automatic-speech-recognition", whisper, CLIPS, return_timestamps=True, **hearing)


torch.manual_seed(0)
with run():
    read()
    look()
    listen()
print(torch.rand(1))
